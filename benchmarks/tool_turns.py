"""Episodes whose tool sleeps for random times: overlapping turns against lockstep.

    python benchmarks/tool_turns.py [--seeds N]

A default batch of 64 episodes each make seven calls and then answer. A call sleeps for a log-normal time with
a median of 0.1 s and a sigma of 1, the same in both modes. The engine is a script that takes 20 ms for a call
of any size, as a GPU with room to spare does. The exit status is 1 if overlapping is not twice as fast.
"""

import argparse
import random
import statistics
import sys
import time
from types import SimpleNamespace
from typing import Any

from rl_llm import load_tokenizer
from rl_llm.conversations import Chat
from rl_llm.tasks import TaskConfig, make_task, play

EPISODES, CALLS, MEDIAN, SIGMA, ENGINE_SECONDS, TARGET = 64, 7, 0.1, 1.0, 0.02, 2.0
CALL = '<tool_call>{"name": "wait"}</tool_call>'


class Sleeper:
    def reset(self, sleeps: list[float]) -> None:
        self._sleeps = iter(sleeps)

    def wait(self) -> str:
        """Waits for a while."""
        time.sleep(next(self._sleeps))
        return "Rested."


def seconds(chat: Chat, seed: int, overlap: bool) -> float:
    generator = random.Random(seed)
    sleeps = [[MEDIAN * generator.lognormvariate(0, SIGMA) for _ in range(CALLS)] for _ in range(EPISODES)]
    rows = [{"prompt": "Rest.", "sleeps": each} for each in sleeps]
    task = make_task(TaskConfig(task=rows, tools=(Sleeper,), reward=lambda completion: 1, held_out=0))

    def generate(prompts: list[list[int]]) -> list[Any]:
        time.sleep(ENGINE_SECONDS)
        texts = ["Done." if chat.decode(ids).count("Rested.") == CALLS else CALL for ids in prompts]
        replies = [chat.tokenizer.encode(text) + chat.stop_ids[:1] for text in texts]
        return [SimpleNamespace(tokens=ids, log_probs=[0.0] * len(ids)) for ids in replies]

    started = time.perf_counter()
    groups = play(task, task.train, chat, generate, overlap=overlap)
    assert all(episode.turns == CALLS + 1 for (episode,) in groups)
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    chat, ratios = Chat(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")), []
    print("| Seed | Lockstep, seconds | Overlapping | Speed |", "| --- " * 4 + "|", sep="\n")
    for seed in range(parser.parse_args().seeds):
        lockstep, overlapping = (seconds(chat, seed, overlap) for overlap in (False, True))
        ratios.append(lockstep / overlapping)
        print(f"| {seed} | {lockstep:.1f} | {overlapping:.1f} | {ratios[-1]:.1f}x |", flush=True)
    print(f"Median: {statistics.median(ratios):.1f}x")
    return 0 if statistics.median(ratios) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
