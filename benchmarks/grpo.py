"""One GRPO step against TRL's: time and peak memory, each contender in a process of its own.

    python benchmarks/grpo.py [short] [long] [--steps N] [--peer-steps N] [--threads N] [--cpu-time]

Both train all weights with AdamW in float32 on the same prompts and reward, with no KL term and no gradient
checkpointing. `short` is 4 prompts x 8 samples of up to 16 new tokens. `long` is 2 x 8 of exactly 128 after a
brief prompt, where sharing the prompt helps least. The first step is not timed, and neither side's figures
include saving the result. The exit status is 1 if `short` misses a target.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

SAMPLES, LR = 8, 1e-6
SPEED_TARGET, MEMORY_TARGET = 3.5, 0.6


class Case(NamedTuple):
    prompts: int
    least_tokens: int
    most_tokens: int
    question: str


CASES = {
    # With the chat template a prompt has about 64 tokens, four fifths of a sequence.
    "short": Case(
        4,
        0,
        16,
        "What is {expression}? Work it out in your head, do not explain the steps that you took, "
        "and give the result as a number.",
    ),
    # About 40 tokens, a quarter of a sequence.
    "long": Case(2, 128, 128, "What is {expression}?"),
}


class Record:
    """When each step ended, and the process's peak memory by then."""

    def __init__(self) -> None:
        self.ends: list[tuple[float, float]] = []
        self.gigabytes = 0.0
        self.trained: list[float] = []

    def step_ended(self, trained_share: float = 1.0) -> None:
        self.ends.append((time.perf_counter(), time.process_time()))
        self.trained.append(trained_share)
        unit = 1 if sys.platform == "darwin" else 1024
        self.gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9

    def seconds(self, *, cpu: bool = False) -> float:
        return (self.ends[-1][cpu] - self.ends[0][cpu]) / (len(self.ends) - 1)

    def speed(self, peer: "Record", cpu: bool) -> float:
        return peer.seconds(cpu=cpu) / self.seconds(cpu=cpu)

    def line(self, name: str, peer: "Record", cpu: bool) -> str:
        speed = f"{self.seconds():.1f} | {self.seconds(cpu=True):.1f} | {self.speed(peer, cpu):.1f}x"
        memory = f"{self.gigabytes:.1f} | {self.gigabytes / peer.gigabytes:.0%}"
        return f"| {name} | {speed} | {memory} | {statistics.fmean(self.trained[1:]):.0%} |"


def ours(options: argparse.Namespace, folder: str, case: Case, skip: bool) -> Record:
    from rl_trainers import Callback, Trainer

    record = Record()

    class Clock(Callback):
        def on_log(self, trainer: Trainer, row: Any) -> None:
            record.step_ended(row["trained_share"])

    task = {"task": "arithmetic", "task_options": {"template": case.question}}
    task |= {"min_new_tokens": case.least_tokens, "max_new_tokens": case.most_tokens}
    update = {"lr": LR, "lora_rank": 0, "optimizer": "adamw", "optimizer_options": {"weight_decay": 0.0}}
    sizes = {"batch_size": case.prompts, "samples": SAMPLES, "steps": options.steps + 1}
    settings = task | update | sizes | {"model": options.model, "threads": options.threads}
    Trainer.create("grpo", out=folder, skip_no_signal=skip, **settings).run(quiet=True, callbacks=[Clock()])
    return record


def theirs(options: argparse.Namespace, folder: str, case: Case) -> Record:
    import torch
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from rl_llm.tasks import make_task

    torch.set_num_threads(options.threads)
    record, task = Record(), make_task("arithmetic", template=case.question)
    prompts = task.batch(0, case.prompts * (options.peer_steps + 1))
    rows = Dataset.from_list([{"prompt": each.messages, "answer": each.data["answer"]} for each in prompts])

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            record.step_ended()

    def reward(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
        return [
            task.reward(reply[0]["content"], right) for reply, right in zip(completions, answer, strict=True)
        ]

    config = GRPOConfig(
        output_dir=folder,
        max_steps=options.peer_steps + 1,
        per_device_train_batch_size=case.prompts * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=case.most_tokens,
        generation_kwargs={"min_new_tokens": case.least_tokens} if case.least_tokens else None,
        learning_rate=LR,
        beta=0.0,
        loss_type="grpo",
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(options.model, reward, config, train_dataset=rows, callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return record


def alone(contender: Any, options: argparse.Namespace, *arguments: Any) -> Record:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(contender, options, folder, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help="short, long, or by default both")
    parser.add_argument("--cpu-time", action="store_true", help="compare CPU seconds, as on a busy machine")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument(
        "--peer-steps", type=int, default=3, help="TRL's timed steps, which all do equal work"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS=str(options.threads), HF_HUB_DISABLE_TELEMETRY="1")
    print("| | Seconds a step | CPU seconds | Speed | Peak GB | Memory | Episodes trained on |")
    print("| --- " * 7 + "|")
    met, cpu = True, options.cpu_time
    for name in options.cases:
        peer = alone(theirs, options, CASES[name])
        print(peer.line(f"{name}: TRL", peer, cpu), flush=True)
        for label, skip in {"without skipping": False, "with skipping": True}.items():
            record = alone(ours, options, CASES[name], skip)
            print(record.line(f"{name}: `rl train grpo`, {label}", peer, cpu), flush=True)
            if name == "short":
                met &= round(record.speed(peer, cpu), 1) >= SPEED_TARGET
                met &= record.gigabytes <= MEMORY_TARGET * peer.gigabytes
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
