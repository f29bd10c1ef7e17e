"""Post-trains small real models with each language algorithm: the table of docs/language-models.md.

    python benchmarks/learn_language.py [NAME ...] [--out FOLDER]

Without names, every row runs but grpo-vllm, which needs vLLM. The exit status is 1 if a row misses its gain.
"""

import argparse
import csv
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_llm import load_model
from rl_llm.tasks import make_task, read_prompts
from rl_trainers import Trainer

COMMON = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "precision": "float32"}
# "What is 19 + 20?", rewarded if the last number of the reply is the sum. 353 prompts, and 88 held out.
SUMS = {"task": "arithmetic", "max_new_tokens": 16}
VLLM = {"engine": "vllm", "engine_options": {"enforce_eager": True}}
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The 360M model knows these sums, and fails only by running out of tokens before it gives them.
TERSE = {"model": LARGER, "task": "arithmetic", "max_new_tokens": 4, "batch_size": 8, "precision": "auto"}
TAUGHT = {"teacher": LARGER, "task": "arithmetic", "max_new_tokens": 16, "batch_size": 8, "lr": 5e-4}
# One tile of 256 pixels, which a CPU can afford.
TILE = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}
VLM = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "image_options": TILE, "batch_size": 8, "lr": 5e-4}
SEEING = VLM | {"reward": "number", "max_new_tokens": 4}


def wrong_sum(prompt: Any, generator: random.Random) -> str:
    mistake = abs(prompt.data["answer"] + generator.choice([-10, -2, -1, 1, 2, 10]))
    return f"{prompt.data['expression']} = {mistake + (mistake == prompt.data['answer'])}"


def right_sum(prompt: Any) -> str:
    return f"{prompt.data['expression']} = {prompt.data['answer']}"


def demonstration(prompt: Any, generator: random.Random) -> list[dict[str, Any]]:
    return [{"completion": right_sum(prompt)}]


def preference(prompt: Any, generator: random.Random) -> list[dict[str, Any]]:
    """Two replies of the same form, so that only the sum tells them apart."""
    return [{"chosen": right_sum(prompt), "rejected": wrong_sum(prompt, generator)}]


def bare_answer(prompt: Any, generator: random.Random) -> list[dict[str, Any]]:
    return [{"completion": str(prompt.data["answer"])}]


def direct_or_not(prompt: Any, generator: random.Random) -> list[dict[str, Any]]:
    """The rejected reply is wrong, or like the model's own begins to explain and never gives the sum."""
    explains = f"To find the sum of {prompt.data['expression'].replace('+', 'and')}, we need to add"
    rejected = wrong_sum(prompt, generator) if generator.random() < 0.25 else explains
    return [{"chosen": right_sum(prompt), "rejected": rejected}]


def labelled(prompt: Any, generator: random.Random) -> list[dict[str, Any]]:
    """One reply to each prompt, so there are no pairs."""
    good, (pair,) = generator.random() < 0.5, direct_or_not(prompt, generator)
    return [{"completion": pair["chosen" if good else "rejected"], "label": good}]


def circles(out: Path) -> dict[str, str]:
    """Files of 80 and 40 pictures, each with one to four circles to count."""
    from PIL import Image, ImageDraw

    generator, files = random.Random(0), {}
    for setting, size in {"task": 80, "held_out_file": 40}.items():
        rows = []
        for number in range(size):
            count, image = number % 4 + 1, Image.new("RGB", (256, 256), "white")
            for cell in generator.sample(range(9), count):
                centre = [43 + 85 * each + generator.randint(-8, 8) for each in divmod(cell, 3)]
                colour = generator.choice(["red", "green", "blue", "black"])
                ImageDraw.Draw(image).circle(centre, generator.randint(20, 30), colour)
            image.save(out / (name := f"{setting}-{number}.png"))
            other = generator.choice([each for each in range(1, 5) if each != count])
            row = {"prompt": "How many circles are there?", "image": name, "answer": count}
            rows.append(json.dumps(row | {"chosen": f"{count}.", "rejected": f"{other}."}))
        files[setting] = str(out / f"circles-{setting}.jsonl")
        Path(files[setting]).write_text("\n".join(rows))
    return files


def mixed_replies(prompt: Any, generator: random.Random) -> list[dict[str, Any]]:
    """A quarter right, a quarter wrong, and half evasive: imitation alone learns to evade."""
    replies = [right_sum(prompt), wrong_sum(prompt, generator), "I do not know.", "I do not know."]
    return [{"completion": reply, "reward": float(index == 0)} for index, reply in enumerate(replies)]


@dataclass(frozen=True)
class Row:
    algorithm: str
    steps: int
    settings: dict[str, Any]
    gain: float
    """By how much each held-out measure must rise."""
    examples: Callable[[Any, random.Random], list[dict[str, Any]]] | None = None


ROWS = {
    "grpo": Row("grpo", 30, SUMS | {"batch_size": 4}, 0.2),
    "grpo-vllm": Row("grpo", 12, SUMS | VLLM | {"batch_size": 4}, 0.2),
    "token-ppo": Row("token-ppo", 12, SUMS | {"batch_size": 8, "epochs": 1}, 0.2),
    "expert-iteration": Row("expert-iteration", 12, SUMS | {"batch_size": 4}, 0.2),
    "sft": Row("sft", 15, SUMS, 0.2, demonstration),
    "dpo": Row("dpo", 20, {}, 0.1, preference),
    "reward-model": Row("reward-model", 40, {}, 0.1, preference),
    "ilql": Row("ilql", 40, SUMS, 0.2, mixed_replies),
    **{
        loss: Row("dpo", 12, SUMS | {"loss": loss, "batch_size": 8}, 0.2, direct_or_not)
        for loss in ("ipo", "orpo", "simpo")
    },
    "kto": Row("kto", 12, SUMS | {"batch_size": 8}, 0.2, labelled),
    "distill": Row("distill", 20, TAUGHT, 0.2),
    "distill-dataset": Row("distill", 20, TAUGHT, 0.2, mixed_replies),
    "sft-360m": Row("sft", 8, TERSE, 0.2, bare_answer),
    "sft-360m-8bit": Row("sft", 8, TERSE | {"quantize": "8bit"}, 0.2, bare_answer),
    "sft-360m-4bit": Row("sft", 8, TERSE | {"quantize": "4bit"}, 0.2, bare_answer),
    "sft-images": Row("sft", 20, SEEING, 0.1),
    # dpo lowers the chance of both digits, and the model turns to words. So its measure is the pairs.
    "dpo-images": Row("dpo", 20, VLM, 0.2),
    "orpo-images": Row("dpo", 20, SEEING | {"loss": "orpo"}, 0.1),
    "grpo-images": Row("grpo", 20, SEEING | {"samples": 6}, 0.1),
}


def write_examples(row: Row, out: Path) -> dict[str, str]:
    """The settings that name the row's files. Both sides of the split are the task's own."""
    if "image_options" in row.settings:
        files = circles(out)
        files |= {"dataset": files["task"]} if row.algorithm == "dpo" else {}
        return {name: file for name, file in files.items() if name != "task" or "reward" in row.settings}
    if row.examples is None:
        return {}
    task, generator = make_task("arithmetic"), random.Random(0)
    files = {}
    for setting, prompts in {"dataset": task.train, "held_out_file": task.held_out}.items():
        lines = [
            json.dumps({"prompt": p.text, **each}) for p in prompts for each in row.examples(p, generator)
        ]
        files[setting] = out / f"{row.algorithm}-{setting}.jsonl"
        files[setting].write_text("\n".join(lines))
    return {setting: str(path) for setting, path in files.items()}


def measures(trainer: Trainer, row: Row, *, saved: bool) -> dict[str, float]:
    """Rewards after training are those of the saved folder, loaded afresh, unless images are shown."""
    algorithm: Any = trainer.algorithm
    if algorithm.player is None:
        return {"accuracy": statistics.fmean(trainer.evaluate())}
    model, config = algorithm.model, algorithm.config
    if config.image_options:
        with algorithm.player.opened() as task:  # with a dataset, the task does not get the held-out file
            task.held_out = read_prompts(config.held_out_file)
    elif saved:
        model = load_model(str(trainer.path / "model"))

    def reward(temperature: float, seeds: int) -> float:
        return statistics.fmean(
            each for seed in range(seeds) for each in algorithm.player.evaluate(model, 200, seed, temperature)
        )

    found = {"greedy reward": reward(0, 1)}
    if row.algorithm == "grpo" and not config.image_options:
        found["sampled reward"] = reward(1, 2)
    return found


def run(name: str, row: Row, out: Path) -> bool:
    settings = COMMON | row.settings | write_examples(row, out)
    trainer = Trainer.create(row.algorithm, out=out / name, steps=row.steps, **settings)
    before = measures(trainer, row, saved=False)
    started = time.process_time()
    trainer.run(quiet=True)
    seconds = time.process_time() - started
    after = measures(trainer, row, saved=True)
    with (trainer.path / "metrics.csv").open() as file:
        gaps = [float(line["log_prob_gap"]) for line in csv.DictReader(file) if line.get("log_prob_gap")]
    gap = f"{statistics.fmean(gaps):.3f}" if gaps else ""
    for measure, value in after.items():
        missed = " MISSED" * (value - before[measure] < row.gain)
        cells = [
            name,
            row.steps,
            measure,
            f"{before[measure]:.2f}",
            f"{value:.2f}{missed}",
            f"{seconds:.0f}",
            gap,
        ]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    return all(after[measure] - before[measure] >= row.gain for measure in after)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ROWS))
    parser.add_argument("--out", type=Path, help="where run folders go (default: a new temporary folder)")
    options = parser.parse_args()
    names = options.names or [name for name in ROWS if name != "grpo-vllm"]
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"no row is named {unknown[0]}")
    out = options.out or Path(tempfile.mkdtemp(prefix="learn-language-"))
    out.mkdir(parents=True, exist_ok=True)
    print(
        f"Runs are in {out}\n\n| Run | Steps | Held-out measure | Before | After | CPU seconds | Engine gap |"
    )
    print("| --- " * 7 + "|", flush=True)
    met = [run(name, ROWS[name], out) for name in names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
