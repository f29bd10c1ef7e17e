"""Whether an env's rewards have a size that networks can learn from, and its episodes end as they should."""

import numpy as np

from .experience import Experience
from .findings import Finding

LARGE_REWARD, SMALL_REWARD = 100.0, 1e-3


def reward_scale(random: Experience, remedy: str | None) -> Finding:
    """`remedy` names a setting that makes large rewards harmless."""
    check, sizes = "reward scale", np.abs(random.reward[random.reward != 0])
    if not np.isfinite(sizes).all():
        return Finding(check, "problem", "Some rewards are NaN or infinite. A run stops at the first.")
    if not len(sizes):
        sparse = f"{random.reward.size:,} random steps earned no reward, so learning may be slow to start."
        return Finding(check, "note", sparse)
    usual, low, high = np.sqrt(np.mean(random.reward**2)), random.reward.min(), random.reward.max()
    found = f"Rewards of random play lie between {low:.3g} and {high:.3g}"
    if usual > LARGE_REWARD:
        if remedy:
            return Finding(check, "note", f"{found}. That is large, but {remedy} makes up for it.")
        harm = "which is too large: values and their gradients will swamp the networks"
        return Finding(check, "problem", f"{found}, {harm}. Divide them by about {_round(usual):,.0f}.")
    # Rewards that fade with the distance from a goal are tiny too, but over many orders of magnitude.
    if sizes.max() < SMALL_REWARD and np.median(sizes) > sizes.max() / 30:
        if remedy and "normalize" in remedy:
            return Finding(check, "note", f"{found}. That is small, but {remedy} makes up for it.")
        harm = "which is too small: a network's own noise will drown them"
        factor = _round(1 / sizes.max())
        return Finding(check, "problem", f"{found}, {harm}. Multiply them by about {factor:,.0f}.")
    return Finding(check, "ok", f"{found}.")


def _round(number: float) -> float:
    return 10.0 ** round(float(np.log10(number)))


def time_limits(random: Experience, played: Experience | None = None) -> Finding:
    """`played` shows limits that random play does not live to see."""
    check = "time limits"
    for experience in filter(None, (random, played)):
        limit = _terminating_limit(experience)
        # A good policy may always take equally long, but hardly a long and round number of steps.
        if limit is None or (experience is played and (limit < 50 or limit % 50 > 1)):
            continue
        count = np.count_nonzero(experience.elapsed == limit)
        found = f"All {count:,} episodes that reached step {limit:,} ended there as terminated"
        if _has_clock(experience, limit) or _has_last_states(experience, limit):
            meant = "The observation shows the time, so this is sound if the task itself ends there."
            return Finding(check, "note", f"{found}, like a time limit. {meant}")
        harm = "The agent cannot see it coming, and learns that ordinary states are worth nothing."
        fix = "Return truncated=True and terminated=False there."
        return Finding(check, "problem", f"{found}: a time limit is reported as a termination. {harm} {fix}")
    both = list(filter(None, (random, played)))
    episodes = sum(int(each.done.sum()) for each in both)
    if not episodes:
        return Finding(
            check, "skipped", f"No episode ended in {random.done.shape[1]:,} steps. Raise --steps."
        )
    cut = episodes - sum(int(each.terminated.sum()) for each in both)
    longest = max(int(each.elapsed.max()) for each in both)
    found = f"Of {episodes:,} episodes, {cut:,} were truncated"
    return Finding(check, "ok", f"{found}. Up to step {longest:,}, no termination looks like a time limit.")


def _terminating_limit(experience: Experience) -> int | None:
    """The step at which every episode terminates, if the steps before it make that no accident."""
    limit = int(experience.elapsed.max())
    there = experience.elapsed == limit
    if limit == 1 or not experience.terminated[there].all():
        return None
    before = (experience.elapsed < limit) & (experience.elapsed >= limit - max(5, limit // 4))
    chance = (experience.done[before].sum() + 1) / (before.sum() + 2)
    return limit if chance ** there.sum() < 1e-6 else None


def _has_last_states(experience: Experience, limit: int) -> bool:
    """Whether the last action is always taken in one of a few states, which occur at no earlier step."""
    last, earlier = (
        {state.tobytes() for state in experience.seen[steps]}
        for steps in (experience.elapsed == limit - 1, experience.elapsed < limit - 1)
    )
    return 2 * len(last) <= int(np.sum(experience.elapsed == limit - 1)) and last.isdisjoint(earlier)


def _has_clock(experience: Experience, limit: int) -> bool:
    """Whether a linear function of the observation tells the time, or the last step, in other envs too."""
    seen = np.nan_to_num(experience.seen.astype(float), posinf=0, neginf=0)
    features = np.concatenate((seen, np.ones_like(seen[..., :1])), -1)
    targets = np.stack((experience.elapsed, experience.elapsed == limit), -1).astype(float)
    weights = np.linalg.lstsq(np.concatenate(features[1:]), np.concatenate(targets[1:]), rcond=None)[0]
    errors = np.mean((features[0] @ weights - targets[0]) ** 2, 0)
    return bool((errors < 0.002 * targets[0].var(0)).any())
