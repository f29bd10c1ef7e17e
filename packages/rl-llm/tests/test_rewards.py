import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from small_chats import Script, small_chat, turns

from rl_llm.tasks import Judge, TaskConfig, make_task, play

MIXED = [{"prompt": "Sum", "answer": "5"}, {"prompt": "Poem", "keyword": "rain"}]
KEY = "sk-made-up-for-this-test"


def played(rows, *replies, state=None, **settings):
    task, chat = make_task(TaskConfig(task=rows, **settings)), small_chat()
    groups = play(
        task, task.train, chat, Script(chat, *replies), samples=len(replies) // len(rows), trainer_state=state
    )
    return [episode for group in groups for episode in group]


def poem(completion, keyword):
    return keyword and float(keyword in completion)


def length(completion, scale=1):
    return scale * len(completion)


def test_rewards_are_weighted_and_none_means_not_my_row():
    settings = {
        "reward": ["number", poem, length],
        "reward_weights": (1, 10, 0.5),
        "reward_options": {"scale": 2},
    }
    first, second = played(MIXED, "5", "rain", **settings)
    assert first.rewards == {"number": 1, "poem": None, "length": 2}
    assert second.rewards == {"number": None, "poem": 1, "length": 8}
    assert (first.reward, second.reward) == (2, 14)


def test_one_failing_reward_voids_the_sum_and_shows_its_traceback_once(caplog):
    def fragile(completion):
        return 1 / int(completion)

    episodes = played(MIXED, "0", "0", "1", "0", reward=[length, fragile])
    assert [each.reward for each in episodes] == [None, None, 2, None]
    assert caplog.text.count("Traceback") == caplog.text.count("return 1 / int(completion)") == 1


def test_a_ranking_reward_is_never_taken_from_single_calls(caplog):
    def rank(completions):
        return [sorted(map(int, completions)).index(int(each)) for each in completions]

    def picky(completions):
        assert len(completions) == 1, "too many"
        return [0.0]

    assert [each.reward for each in played(MIXED, "7", "x", "3", "9", reward=rank)] == [1, None, 0, 2]
    assert [each.reward for each in played(MIXED, "a", "b", reward=picky)] == [None, None]
    assert "too many" in caplog.text


def test_a_batch_reward_gets_none_for_the_rows_that_lack_a_column():
    def either(completions, answer, keyword):
        return [(a or k) in text for text, a, k in zip(completions, answer, keyword, strict=True)]

    task, chat = make_task(TaskConfig(task=MIXED, reward=either)), small_chat()
    assert [play(task, [each], chat, Script(chat, "5"))[0][0].reward for each in task.train] == [1, 0]


def test_async_rewards_run_together():
    meeting = asyncio.Barrier(3)

    async def single(completion):
        await asyncio.wait_for(meeting.wait(), 30)
        return 1

    async def batch(completions):
        await asyncio.wait_for(meeting.wait(), 30)
        return [2, 4]

    assert [each.reward for each in played(MIXED, "a", "b", reward=[single, batch])] == [3, 5]


@pytest.mark.parametrize("chats", [False, True])
def test_trl_style_gives_trls_arguments(chats):
    seen = {}

    def reward(prompts, completions, completion_ids, answer, trainer_state, log_extra, log_metric, **others):
        seen.update(locals())
        log_extra("note", ["a", "b"])
        log_metric("share", 0.25)
        return [1.0, float("nan")]

    rows = [{**row, "prompt": turns(row["prompt"])} for row in MIXED] if chats else MIXED
    episodes = played(rows, "5<|start|>", "x", reward=[reward, "exact"], reward_style="trl", state="state")
    assert seen["prompts"] == [row["prompt"] for row in rows]
    assert seen["completions"] == [
        [{"role": "assistant", "content": each}] if chats else each for each in "5x"
    ]
    assert seen["completion_ids"][1] == small_chat().tokenizer.encode("x<|end|>")
    assert (seen["answer"], seen["others"], seen["trainer_state"]) == (
        ["5", None],
        {"keyword": [None, "rain"]},
        "state",
    )
    assert [each.rewards["reward"] for each in episodes] == [1, None]
    assert (episodes[1].notes, episodes[1].metrics) == ({"note": "b"}, {"share": 0.25})


def test_a_function_that_seems_written_for_trl_gets_the_hint(caplog):
    with pytest.raises(ValueError, match=r"takes 'completion_ids'.*reward_style to trl"):
        played(MIXED, reward=lambda completion_ids, **_: [0])
    [episode, _] = played(
        MIXED, "a", "b", reward=lambda completions: [each[0]["content"] for each in completions]
    )
    assert "reward_style to trl" in episode.error
    caplog.clear()
    played(MIXED, "a", "b", reward=lambda completions, **_: [len(each) for each in completions])
    assert "reward_style to trl" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": [length, length], "reward_weights": (1,)}, "need 2 finite numbers"),
        ({"reward": [length, poem], "reward_options": {"size": 1}}, "no option 'size'"),
        ({"reward": [length, lambda completion, city: 0]}, "takes 'city'"),
        ({"reward": "judge:http://127.0.0.1:1/v1"}, "name of its model"),
        (
            {"reward": "judge:http://127.0.0.1:1", "reward_options": {"model": "m", "api_key": KEY}},
            "'api_key'",
        ),
        (
            {"reward": f"judge:http://me:{KEY}@127.0.0.1:1", "reward_options": {"model": "m"}},
            "without a password",
        ),
        (
            {"reward": "judge:http://127.0.0.1:1", "reward_options": {"model": "m", "key_variable": KEY}},
            "is set",
        ),
    ],
)
def test_mistakes_are_named_and_no_key_is_repeated(settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        make_task(TaskConfig(task=MIXED, **settings))
    assert KEY not in str(caught.value)


@pytest.fixture
def judge(monkeypatch):
    """A server on loopback. A reply of the policy says how it answers."""

    class Mock(BaseHTTPRequestHandler):
        requests, active, counts, released = [], [], [], threading.Event()

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            said = json.loads(body["messages"][1]["content"])["conversation"][-1]["content"]
            self.requests.append((said, self.path, self.headers["Authorization"], body))
            tries = sum(each[0] == said for each in self.requests)
            if said == "hang":
                self.released.wait(30)
                return
            self.active.append(self)
            self.counts.append(len(self.active))
            time.sleep(0.02)
            self.active.remove(self)
            status = {"busy": 429 if tries < 3 else 200, "down": 503, "refused": 401}.get(said, 200)
            good = {"choices": [{"message": {"content": "Score: 4" if said == "busy" else said}}]}
            text = json.dumps(good if status == 200 else {"error": self.headers["Authorization"]}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        Mock.url = f"http://127.0.0.1:{server.server_port}/v1"
        yield Mock
        Mock.released.set()
        server.shutdown()


def test_a_judge_reads_scores_and_keeps_to_its_concurrency(judge):
    verdicts = [
        "7",
        "Fine.\nScore: 8/10",
        "Score: 1, or rather **Score:** 2.5",
        "Score: -1",
        "Score: 11",
        "Good",
    ]
    options = {"model": "big", "rubric": "Be fair.", "concurrency": 2}
    episodes = played(MIXED, *verdicts, reward=f"judge:{judge.url}", reward_options=options)
    assert [each.reward for each in episodes] == [0.7, 0.8, 0.25, None, None, None]
    assert max(judge.counts) <= 2
    _, path, key, body = next(each for each in judge.requests if each[0] == "7")
    assert (path, key, body["model"]) == ("/v1/chat/completions", f"Bearer {KEY}", "big")
    assert body["messages"][0]["content"].startswith("Be fair.")
    assert json.loads(body["messages"][1]["content"])["reference_answer"] == "5"


def test_a_judge_retries_gives_up_in_time_and_hides_its_key(judge, caplog):
    reward = Judge(judge.url, "big", timeout=1, retries=2, backoff=0)
    episodes = played(MIXED, "busy", "down", "refused", "hang", reward=reward)
    assert [each.reward for each in episodes] == [0.4, None, None, None]
    assert sorted(each[0] for each in judge.requests) == ["busy"] * 3 + ["down"] * 3 + ["hang"] * 3 + [
        "refused"
    ]
    assert "status 401" in episodes[2].error
    assert KEY not in caplog.text + repr(episodes)
