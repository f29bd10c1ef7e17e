"""Each process's peak memory in a whole run, beside the estimate: the table of docs/language-sizes.md.

    python benchmarks/language_memory.py [--device cuda] [WORD ...]

A run loads, takes two steps of sft, saves a checkpoint and writes its model. On a CPU the model is
SmolLM2-360M-Instruct, a row has 128 tokens, and the figure is the growth of the resident memory that is no
file's, sampled every 10 ms (Linux). glibc is told to give freed tensors back, which by default it does late.
On a GPU the model has random weights in the shape of Llama 3 8B, a row has 1,024 tokens, and the figure is
the most that torch allocated. A word selects the rows whose name holds it.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ENVIRONMENT = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
FULL, CHECKPOINTED = {"lora_rank": 0}, {"gradient_checkpointing": True}
ROWS = {
    "cpu": {
        "LoRA, float32": (1, CHECKPOINTED | {"precision": "float32"}),
        "LoRA": (1, CHECKPOINTED),
        "LoRA, 8bit": (1, CHECKPOINTED | {"quantize": "8bit"}),
        "LoRA, 4bit": (1, CHECKPOINTED | {"quantize": "4bit"}),
        "LoRA, float32, two processes, sharded": (2, CHECKPOINTED | {"precision": "float32", "shard": True}),
        "all weights, two processes": (2, CHECKPOINTED | FULL),
        "all weights, two processes, sharded": (2, CHECKPOINTED | FULL | {"shard": True}),
    },
    "cuda": {
        "LoRA": (1, {}),
        "LoRA, checkpointed, 4,096 tokens": (1, CHECKPOINTED | {"max_length": 4096}),
        "LoRA, 8bit, checkpointed, 4,096 tokens": (
            1,
            CHECKPOINTED | {"max_length": 4096, "quantize": "8bit"},
        ),
        "LoRA, 4bit, checkpointed, 4,096 tokens": (
            1,
            CHECKPOINTED | {"max_length": 4096, "quantize": "4bit"},
        ),
    },
}


def random_8b(folder: Path) -> str:
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    with torch.device("cuda"):
        config = transformers.LlamaConfig(vocab_size=128256, **sizes)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(1000)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder)
    return str(folder)


def anonymous_bytes() -> int:
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def one_process(settings: dict) -> None:
    import torch

    import rl_trainers
    from rl_trainers.algorithms.language import memory, sft  # noqa: F401
    from rl_trainers.optim import distributed

    start = peak = anonymous_bytes()

    def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, anonymous_bytes())
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    generator, ranks = random.Random(0), int(os.environ.get("WORLD_SIZE", 1))
    length = settings.get("max_length", settings["micro_batch_tokens"])
    rows = [{"input_ids": generator.choices(range(3, 1000), k=length)} for _ in range(4)]
    trainer = rl_trainers.train("sft", dataset=rows, steps=2, batch_size=ranks, quiet=True, **settings)
    used = peak - start if settings["device"] == "cpu" else torch.cuda.max_memory_allocated()
    expected = sum(memory.estimate(trainer.config, trainer.algorithm.origin.outline, ranks).values())
    weights = sum(distributed.local(each).nbytes for each in trainer.algorithm.model.parameters())
    found = json.dumps([used, expected, weights])
    Path(settings["out"], f"peak-{os.environ.get('RANK', 0)}").write_text(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--device", choices=ROWS, default="cpu")
    parser.add_argument("--process", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.process:
        one_process(options.process)
        return
    tokens = {"micro_batch_tokens": 128 if options.device == "cpu" else 1024}
    with tempfile.TemporaryDirectory() as shared:
        model = "HuggingFaceTB/SmolLM2-360M-Instruct" if options.device == "cpu" else random_8b(Path(shared))
        print("| Run | Weights in a process, GB | Peak of each process | Estimate |\n" + "| --- " * 4 + "|")
        for name, (ranks, own) in ROWS[options.device].items():
            if options.words and not any(word in name for word in options.words):
                continue
            with tempfile.TemporaryDirectory() as out:
                settings = json.dumps({"model": model, "device": options.device, "out": out, **tokens, **own})
                torchrun = [
                    "-m",
                    "torch.distributed.run",
                    "--master-addr=127.0.0.1",
                    f"--nproc-per-node={ranks}",
                ]
                command = [sys.executable, *torchrun * (ranks > 1), __file__, "--process", settings]
                subprocess.run(command, check=True, env=os.environ | ENVIRONMENT)
                found = [json.loads(each.read_text()) for each in sorted(Path(out).glob("peak-*"))]
            peaks = ", ".join(f"{used / 1e9:.2f}" for used, *_ in found)
            print(f"| {name} | {found[0][2] / 1e9:.2f} | {peaks} | {found[0][1] / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    main()
