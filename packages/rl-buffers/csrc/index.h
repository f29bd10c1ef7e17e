// All that a buffer knows about its rows except their contents: ids, episodes, and what may be drawn.
//
// A draw picks an anchor row; the unit is then read off the chain round it. Every write and eviction keeps
// the set of possible anchors up to date, so a draw never searches.
#pragma once

#include <optional>

#include "priorities.h"
#include "streams.h"

namespace rl {

struct Rules {
  i64 capacity = 1;
  i64 history = 0;     // An anchor needs this many rows before it, or all since its episode began,
  i64 future = 0;      // and this many after it,
  i64 stride = 1;      // and a step number that is a multiple of this,
  bool whole = false;  // and, if set, every row up to its episode's end.
  i64 group = 0;       // If positive, chains are groups of this size instead of episodes.
  bool weighted = false;
  double half_life = 0;    // If positive, priorities are set by age.
  bool takes = false;      // A drawn anchor is not drawn again until `refill`.
  i64 max_staleness = -1;  // In policy versions; negative for no bound.
  bool skips = false;
};

// A batch [streams, steps]. An empty span stands for something not given.
struct Write {
  i64 streams, steps;
  Span<const i64> keys, versions;
  Span<const i64> places;             // Slots to write to instead of the oldest; kNone turns a row away.
  Span<const std::uint8_t> inherits;  // The row takes the place in its chain of the row it evicts.
  Span<const std::uint8_t> starts;
  std::vector<Span<const std::uint8_t>> ends;
  Span<const double> priorities;
};

class Index {
 public:
  // Unsigned, so that no saved value can overflow.
  struct Counters {
    u64 next_id, written, size, filled, sampled, batches, dropped, version, token, age_base;
    u64 unfinished;  // While a change is under way: 1 + the first id that it may have half written.
    Random random;
    double alpha;
    u64 wanted;  // The size of the last batch that was asked for under a rate limit.
  };
  static_assert(kSavedAs<Counters, 112> && offsetof(Counters, written) == 8 && offsetof(Counters, size) == 16 &&
                offsetof(Counters, filled) == 24 && offsetof(Counters, sampled) == 32 &&
                offsetof(Counters, batches) == 40 && offsetof(Counters, dropped) == 48 &&
                offsetof(Counters, version) == 56 && offsetof(Counters, token) == 64 &&
                offsetof(Counters, age_base) == 72 && offsetof(Counters, unfinished) == 80 &&
                offsetof(Counters, random) == 88 && offsetof(Counters, alpha) == 96 && offsetof(Counters, wanted) == 104);

  Index(const Memory& memory, const Rules& rules)
      : rules(checked(rules)),
        counters(memory.array<Counters>("counters", 1)[0]),
        chains(memory, rules.capacity, rules.skips),
        streams(memory, rules.capacity),
        drawable(memory, "drawable", rules.capacity),
        fitting_(memory, "fitting", rules.capacity),
        taken_(memory, "taken", rules.capacity) {
    if (rules.weighted) priorities.emplace(memory, rules.capacity);
    if (rules.max_staleness >= 0) {
      versions_.emplace(memory, "oldest", memory.array<double>("versions", whole_nodes(rules.capacity)));
    }
  }

  i64 filled() const { return i64(std::min(counters.filled, u64(rules.capacity))); }
  i64 next_id() const { return i64(std::min(counters.next_id, u64(kMaxCount * rules.capacity))); }

  // Records a batch, oldest step first. Fills in its ids and the slots to copy it to (kNone for rows that
  // did not stay), and returns the ids of the rows that ended an episode. `commit` follows the copy.
  std::vector<i64> write(const Write& batch, Span<i64> ids, Span<i64> slots) {
    check(batch);
    begin();
    const double highest = priorities && rules.half_life <= 0 ? highest_surviving(batch) : 0;
    std::vector<i64> ended;
    for (i64 step = 0; step < batch.steps; ++step) {
      for (i64 stream = 0; stream < batch.streams; ++stream) {
        const i64 i = stream * batch.steps + step;
        ids[i] = write_row(batch, i, batch.keys.empty() ? stream : batch.keys[i], highest, ended);
      }
    }
    for (i64 i = 0; i < ids.size(); ++i) slots[i] = chains.find(ids[i]);
    expire();
    return ended;
  }

  void commit() { counters.unfinished = 0; }

  // Undoes a change that was interrupted, or whose process died: its rows go, and the rest is recomputed.
  void recover() {
    if (counters.unfinished == 0) return;
    for (i64 slot = 0; slot < filled(); ++slot) {
      if (u64(chains.id(slot)) >= counters.unfinished - 1) chains.forget(slot);
    }
    rebuild();
    commit();
  }

  // Derives everything else from the chains, the priorities and the rules.
  void rebuild() {
    drawable.clear();
    fitting_.words.clear();
    counters.size = 0;
    for (i64 slot = 0; slot < filled(); ++slot) {
      if (chains.occupied(slot)) chains.repair(slot), ++counters.size;
      else if (priorities) priorities->highest.set(slot, 0);
    }
    for (i64 tail = 0; tail < filled(); ++tail) {
      if (!chains.occupied(tail) || chains.next(tail) != kNone) continue;
      const std::vector<i64> chain = chains.backwards(tail);
      for (auto slot = chain.rbegin(); slot != chain.rend(); ++slot) chains.link_skips(*slot);
      fit_chain(chain);
    }
    if (priorities) priorities->weigh_all(filled(), drawable, counters.alpha);
    if (versions_) versions_->rebuild(filled()), expire();
  }

  // Forgets what another sampler left behind, as if the rows had just been written.
  void reset_sampler() {
    taken_.words.clear();
    if (!priorities) return;
    std::vector<i64> ids;
    for (i64 slot = 0; slot < filled(); ++slot) {
      if (chains.occupied(slot)) ids.push_back(chains.id(slot));
    }
    std::sort(ids.rbegin(), ids.rend());
    counters.age_base = counters.written;
    for (size_t age = 0; age < ids.size(); ++age) {
      const double priority = rules.half_life > 0 ? std::exp2(-double(age + 1) / rules.half_life) : 1;
      priorities->highest.set(chains.find(ids[age]), priority);
    }
  }

  // `weights` is filled unless it is empty.
  void draw(Span<i64> slots, Span<float> weights, double beta) {
    require(drawable.size() >= (rules.takes ? slots.size() : 1) && filled() > 0, "There is too little to draw.");
    begin();
    if (priorities && priorities->total() > 0) {
      std::vector<double> fractions(slots.size());
      for (double& fraction : fractions) fraction = counters.random.uniform();
      priorities->locate({fractions.data(), slots.size()}, slots);
      // The update that usually follows finds the priority itself in the cache.
      for (i64 i = 0; i < slots.size(); ++i) {
        chains.prefetch(slots[i]), priorities->highest.prefetch(slots[i]);
        if (!weights.empty()) weights[i] = priorities->weight(slots[i], beta);
      }
    } else {
      for (i64& slot : slots) {
        chains.prefetch(slot = drawable.draw(counters.random, filled()));
        if (rules.takes) taken_.set(slot, true), refresh(slot);
      }
      for (float& weight : weights) weight = 1;
    }
    ++counters.batches;
    commit();
  }

  // Makes the anchors that were taken drawable again.
  void refill() {
    begin();
    for (i64 word = 0; word * 64 < filled(); ++word) {
      for (u64& bits = taken_.words[word]; bits;) {
        const i64 slot = word * 64 + std::countr_zero(bits);
        bits &= bits - 1;
        refresh(slot);
      }
    }
    commit();
  }

  void check_update(Span<const i64> ids, Span<const double> values) const {
    require(priorities && ids.size() == values.size(), "Each id needs one priority.");
    require_priorities(values);
    for (i64 id : ids) {
      if (id < 0 || id >= next_id()) {
        throw std::out_of_range("This buffer never gave out index " + std::to_string(id) + ". Nothing was changed.");
      }
    }
  }

  // Updates to rows that are gone are dropped and counted. Of several for one row, the last holds.
  void update(Span<const i64> ids, Span<const double> values) {
    check_update(ids, values);
    begin();
    std::vector<i64> slots;
    std::vector<Priorities::Weighed> kept;
    slots.reserve(ids.size()), kept.reserve(ids.size());
    for (i64 i = 0; i < ids.size(); ++i) {
      if (const i64 slot = chains.find(ids[i]); slot != kNone) {
        priorities->prefetch(slot), drawable.prefetch(slot);
        // The power is taken while those lines are on their way.
        slots.push_back(slot), kept.push_back({values[i], Priorities::mass_of(values[i], counters.alpha)});
      }
    }
    counters.dropped += u64(ids.size()) - slots.size();
    priorities->set_many(slots, kept, drawable);
    commit();
  }

  void set_alpha(double alpha) {
    require(priorities && alpha >= 0 && alpha <= kMaxAlpha, "alpha must lie between 0 and 4.");
    begin();
    counters.alpha = alpha;
    priorities->weigh_all(filled(), drawable, alpha);
    commit();
  }

  void advance_version(i64 version) {
    require_version(version);
    begin();
    counters.version = std::max(counters.version, u64(version));
    expire();
    commit();
  }

  const Rules rules;
  Counters& counters;
  Chains chains;
  Streams streams;
  SlotSet drawable;
  std::optional<Priorities> priorities;

 private:
  static const Rules& checked(const Rules& rules) {
    require(rules.capacity > 0 && rules.capacity <= kMaxCapacity, "The capacity is out of range.");
    require(rules.history >= 0 && rules.future >= 0 && rules.stride > 0, "The unit is out of range.");
    return rules;
  }

  static void require_version(i64 version) {
    require(version >= 0 && version < i64(1) << 52, "policy_version must lie in [0, 2**52). Nothing was changed.");
  }

  void check(const Write& batch) const {
    require_priorities(batch.priorities);
    for (i64 version : batch.versions) require_version(version);
    require(!versions_ || !batch.versions.empty(), "Each row needs a policy version.");
    for (i64 place : batch.places) require(place >= kNone && place < rules.capacity, "A slot is out of range.");
    const i64 rows = batch.streams * batch.steps;
    const i64 laps = next_id() / rules.capacity + (batch.places.empty() ? rows / rules.capacity : rows);
    require(laps < kMaxCount - 2, "This buffer has run out of write ids. Nothing was written.");
  }

  void begin() {
    recover();
    counters.unfinished = u64(next_id()) + 1;
  }

  // The rows about to be evicted do not count: an outlier would be handed on for ever.
  double highest_surviving(const Write& batch) {
    const i64 rows = batch.streams * batch.steps;
    for (i64 i = 0; i < rows; ++i) {
      const i64 slot = batch.places.empty() ? (next_id() + i) % rules.capacity : batch.places[i];
      if (slot != kNone) priorities->highest.set(slot, 0);
    }
    return priorities->highest.root() > 0 ? priorities->highest.root() : 1;
  }

  i64 write_row(const Write& batch, i64 i, i64 key, double highest, std::vector<i64>& ended) {
    const i64 oldest = next_id() % rules.capacity;
    const i64 slot = batch.places.empty() ? oldest : batch.places[i];
    const i64 id = slot == kNone ? kNone : next_id() + slot - oldest + (slot < oldest ? rules.capacity : 0);
    if (slot != kNone) {
      counters.next_id = u64(id) + 1;
      counters.filled = std::max(counters.filled, u64(slot) + 1);
      if (priorities) {
        const double given = batch.priorities.empty() ? highest : batch.priorities[i];
        priorities->highest.set(slot, rules.half_life > 0 ? priority_of_now() : given);
      }
      if (versions_) {
        versions_->set(slot, double(batch.versions[i] + 1));
        counters.version = std::max(counters.version, u64(batch.versions[i]));
      }
    }
    ++counters.written;
    if (slot != kNone && !batch.inherits.empty() && batch.inherits[i] && chains.occupied(slot)) {
      if (Streams::Entry& stream = streams.find(key); stream.tail_id == chains.id(slot)) stream.tail_id = id;
      chains.rename(slot, id);
      refresh(slot);
    } else if (slot != kNone || rules.group <= 0) {
      continue_stream(batch, i, streams.find_or_add(key, chains), slot, id, ended);
    }
    return id;
  }

  // A row that was turned away (slot kNone) still counts as a step, and leaves a gap in its episode.
  void continue_stream(const Write& batch, i64 i, Streams::Entry& stream, i64 slot, i64 id, std::vector<i64>& ended) {
    const bool starts = !batch.starts.empty() && batch.starts[i];
    const bool continues = stream.state == Streams::kOpen && !starts;
    // A stream first seen in the middle of an episode has lost that episode's start.
    const bool late = stream.state == Streams::kUnused && !batch.starts.empty() && !starts;
    const i64 step = continues ? stream.next_step : late;
    if (slot != kNone) evict(slot);
    const i64 tail = stream.state == Streams::kOpen ? chains.find(stream.tail_id) : kNone;
    if (tail != kNone && starts) end_episode(tail, ended);

    bool ends = step + 1 == (rules.group > 0 ? rules.group : kMaxCount);
    for (const auto& flags : batch.ends) ends |= flags[i] != 0;
    stream = {stream.key, id, std::uint32_t(step + 1), ends ? Streams::kClosed : Streams::kOpen};
    if (slot == kNone) return;

    chains.append(slot, id, continues ? tail : kNone, step);
    ++counters.size;
    const auto [anchor, ahead] = chains.rewind(slot, rules.future);
    fitting_.set(anchor, fits(anchor, chains.rewind(anchor, rules.history).distance, ahead, false));
    refresh(anchor);
    if (anchor != slot) refresh(slot);
    if (ends) end_episode(slot, ended);
  }

  // Leaves it to the caller to refresh the slot itself.
  void evict(i64 slot) {
    if (!chains.occupied(slot)) return;
    const auto unfit = [&](i64 other) { fitting_.set(other, false), refresh(other); };
    chains.rewind(slot, rules.whole ? rules.capacity : rules.future, unfit);
    i64 follower = chains.next(slot);
    for (i64 k = std::min(rules.history, rules.capacity); k > 0 && follower != kNone; --k) {
      unfit(follower);
      follower = chains.next(follower);
    }
    chains.remove(slot);
    fitting_.set(slot, false);
    taken_.set(slot, false);
    --counters.size;
  }

  void end_episode(i64 tail, std::vector<i64>& ended) {
    chains.ended.set(tail, true);
    ended.push_back(chains.id(tail));
    if (rules.whole) fit_chain(chains.backwards(tail));
  }

  bool fits(i64 slot, i64 behind, i64 ahead, bool finished) const {
    const i64 step = chains.step(slot);
    return behind >= std::min(rules.history, step) && ahead >= rules.future && (finished || !rules.whole) &&
           (rules.stride == 1 || step % rules.stride == 0);
  }

  void fit_chain(const std::vector<i64>& backwards) {
    const i64 length = i64(backwards.size());
    for (i64 ahead = 0; ahead < length; ++ahead) {
      const i64 slot = backwards[ahead];
      fitting_.set(slot, fits(slot, length - 1 - ahead, ahead, chains.ended[backwards[0]]));
      refresh(slot);
    }
  }

  void refresh(i64 slot) {
    drawable.set(slot, fitting_[slot] && !taken_[slot] && (!versions_ || (*versions_)[slot] > 0));
    if (priorities) priorities->weigh(slot, drawable[slot], counters.alpha);
  }

  void set_priority(i64 slot, double priority) {
    priorities->highest.set(slot, priority);
    priorities->weigh(slot, drawable[slot], counters.alpha);
  }

  // Newer rows get ever larger priorities, and all are scaled down before they could overflow.
  // Old rows soon reach zero, so the scaling costs a constant amount per write.
  double priority_of_now() {
    const double doublings = double(counters.written - counters.age_base) / rules.half_life;
    if (doublings < 256) return std::exp2(doublings);
    for (i64 slot : priorities->highest.positive_leaves()) {
      set_priority(slot, priorities->highest[slot] * std::exp2(-doublings));
    }
    counters.age_base = counters.written;
    return 1;
  }

  // A version is kept as version + 1, and as 0 once the row is stale. So are the anchors whose unit needs it.
  void expire() {
    if (!versions_) return;
    const double oldest_allowed = double(counters.version) - double(rules.max_staleness) + 1;
    const auto retire = [&](i64 slot) { versions_->set(slot, 0), refresh(slot); };
    for (i64 left = filled(); left > 0 && versions_->root() > 0 && versions_->root() < oldest_allowed; --left) {
      const i64 slot = versions_->extreme();
      retire(slot);
      if (chains.occupied(slot)) chains.rewind(slot, rules.future, retire);
    }
  }

  Bits fitting_, taken_;
  std::optional<Tree<MinPositive>> versions_;
};

}  // namespace rl
