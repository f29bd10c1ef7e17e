"""Envs that read their row, tools with state, and turns that overlap."""

import asyncio
import sqlite3
import threading

import pytest
from small_chats import Script, small_chat

from rl_llm.tasks import Prompt, Task, TaskConfig, make_task, play
from rl_llm.tools import Tool, Toolbox

ROWS = [{"prompt": "Count.", "goal": 2}, {"prompt": "Count.", "goal": 5}]
ADD = '<tool_call>{"name": "add"}</tool_call>'


def played(*replies, rows=ROWS, overlap=False, **settings):
    chat = small_chat()
    with make_task(TaskConfig(task=rows, **settings)) as task:
        return [each for (each,) in play(task, task.train, chat, Script(chat, *replies), overlap=overlap)]


class Gym:
    def reset(self, *, seed=None, options=None):
        self.goal = options["goal"]
        return f"To {self.goal}", {}

    def step(self, action):
        return "", float(int(action) == self.goal), True, False, {}


class ByName(Gym):
    async def reset(self, goal):
        await asyncio.sleep(0)
        return super().reset(options={"goal": goal})

    async def step(self, action):
        return super().step(action)


class Counter:
    def reset(self, goal, **_):
        self.count, self.goal = 0, goal
        return f" To {goal}."

    async def add(self) -> int:
        """Adds one."""
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count / self.goal


@pytest.mark.parametrize("env", [Gym, ByName])
@pytest.mark.parametrize("rows", [ROWS, [{"goal": 2}, {"goal": 5}]])
def test_an_env_gets_its_row_at_reset(env, rows):
    episodes = played("2", "2", rows=rows, environment=env)
    assert [(each.messages[-2]["content"], each.reward) for each in episodes] == [("To 2", 1), ("To 5", 0)]


@pytest.mark.parametrize("setting", [{"tools": (Counter,)}, {"environment": lambda: Counter()}])
def test_each_episode_has_its_own_instance_of_a_class_of_tools(setting):
    first, second = played(ADD, ADD, ADD, "Done", "Done", **setting)
    assert [each["content"] for each in first.messages if each["role"] != "assistant"][1:] == [
        "Count. To 2.",
        "1",
        "2",
    ]
    assert (first.rewards, second.reward) == ({"Counter": 1}, 0.2)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("place", ["make", "reset", "long", "step", "exit", "close"])
def test_a_failure_costs_only_its_episode(place, overlap, caplog):
    made = []

    class Fragile(Gym):
        def __init__(self):
            made.append(self)
            self.fail("make", made.index(self) == 1)

        def reset(self, options):
            self.fail("reset", options["goal"] == 5)
            text, info = super().reset(options=options)
            return text * (99 if place == "long" and self.goal == 5 else 1), info

        def step(self, action):
            self.fail("step", self.goal == 5)
            if place == "exit" and self.goal == 5:
                raise SystemExit
            return "", 1.0, True, False, {}

        def close(self):
            self.fail("close", True)

        def fail(self, here, now):
            if now and here == place:
                raise OSError("the sandbox is gone")

    task, chat = make_task(TaskConfig(task=ROWS, environment=Fragile)), small_chat()
    groups = play(task, task.train, chat, Script(chat, "1", "1"), overlap=overlap, max_length=200)
    assert sorted(each.reward or 0 for (each,) in groups) == [place == "close", 1]
    assert caplog.text.count("raised:\nTraceback") == 1


def test_a_tool_that_cannot_start_costs_only_its_episode():
    class Fragile(Counter):
        def reset(self, goal):
            return super().reset(1 // (goal - 5))

    assert [each.reward for each in played(ADD, "Done", tools=(Fragile,))] == [-1, None]


def test_an_env_stays_on_one_thread():
    class Database:
        def reset(self):
            self.connection = sqlite3.connect(":memory:")

        def step(self, action):
            return "", self.connection.execute(f"select {action}").fetchone()[0], True, {}

        def close(self):
            self.connection.close()

    assert [each.reward for each in played("1", "2", environment=Database, overlap=True)] == [1, 2]


def test_a_slow_tool_does_not_hold_up_the_other_episodes():
    """The slow call returns only after the other episode's third call, which lockstep would never reach."""
    calls, third = [], threading.Event()

    def add(slow=False):
        if slow:
            return third.wait(30)
        calls.append(1)
        return len(calls) == 3 and third.set()

    chat = small_chat()
    task = Task([Prompt("Q")], reward=lambda completion: 1, tools=Toolbox([Tool("add", "", {}, add)]))
    slow = '<tool_call>{"name": "add", "arguments": {"slow": true}}</tool_call>'

    def generate(prompts):
        texts = [chat.tokenizer.decode(each).partition("<|start|>user")[2] for each in prompts]
        replies = ["Done" if "slow" in text or text.count(ADD) == 3 else ADD for text in texts]
        return Script(chat, *([slow, ADD] if ADD not in texts[0] and "slow" not in texts[0] else replies))(
            prompts
        )

    [[waiting, quick]] = play(task, task.train, chat, generate, samples=2, overlap=True)
    assert (waiting.messages[-2]["content"], quick.turns) == ("true", 4)


def test_no_more_envs_run_at_once_than_concurrency():
    active, counts = [], []

    class Busy(Gym):
        def step(self, action):
            active.append(self)
            counts.append(len(active))
            threading.Event().wait(0.01)
            active.remove(self)
            return super().step(action)

    played(*"111111", rows=ROWS * 3, environment=Busy, overlap=True, concurrency=2, held_out=0)
    assert (len(counts), max(counts) <= 2) == (6, True)
