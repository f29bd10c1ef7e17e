"""Sharded runs on two processes against one. This process is rank 0, and this file run as a script rank 1."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from colour_task import ColourTask, learned, logged
from test_language_families import random_model
from test_language_learners import ONLINE, SGD, UNEVEN, first_batches, joined
from transformers import AutoTokenizer

from rl_llm import load_model
from rl_trainers import RunError, Trainer
from rl_trainers.algorithms.language.sharding import whole
from rl_trainers.core import state

# One row to a pass, so that the ranks make unlike numbers of them.
COMMON = {"batch_size": 3, "micro_batch_tokens": 4}
FULL, ADAM = {"lora_rank": 0}, {"optimizer": "adam", "lr": 1e-2, "max_grad_norm": 0.1}
ADAM |= {"optimizer_options": {"eps": 1e-4}}
OFFLINE = {
    "sft": ("sft", ADAM),
    "sft, all weights": ("sft", FULL | ADAM | {"gradient_checkpointing": True, "kl_coef": 0.1}),
    "sft, accumulated": ("sft", {"accumulate": 2, "peft_config": {"r": 8, "use_dora": True}}),
    "dpo": ("dpo", {"reference_every": 1}),
    "dpo, all weights": ("dpo", FULL),
    "kto": ("kto", {}),
    "reward-model": ("reward-model", {}),
    "ilql": ("ilql", {}),
    "ilql, all weights": ("ilql", FULL),
    "distill": ("distill", {"task": None}),
}
OTHER_FAMILIES = ("mixtral", "gpt2")
RESUMED = SGD | COMMON | FULL | ADAM | {"shard": True, "eval_every": 1}


def gathered(trainer):
    return {name: whole(each).clone() for name, each in learned(trainer).items()}


def weights(task, out, batches, share, **more):
    found, uneven = {}, {"dataset": task.write("uneven", UNEVEN), "held_out_file": task.prompts}
    for name, (algorithm, changes) in OFFLINE.items():
        data = uneven if algorithm in ("sft", "distill") else {}
        trainer = task.train(algorithm, out / name, steps=2, **SGD | COMMON | data | changes | more)
        found[name] = gathered(trainer) | {"measure": torch.tensor(trainer.evaluate())}
    for name, batch in batches.items():
        trainer = task.create(name, out / name, **SGD | COMMON | ONLINE[name] | more)
        list(trainer.algorithm.update(batch[share]))
        found[name] = gathered(trainer)
    models = {"on an adapter": out / "sft/model"} | {each: task.folder / each for each in OTHER_FAMILIES}
    for name, model in models.items():
        found[name] = gathered(task.train("sft", out / name, steps=1, model=model, **SGD | COMMON | more))
    return found


def as_rank(folder, rank):
    task = ColourTask(folder / f"task-{rank}")
    for family in OTHER_FAMILIES:
        random_model(family).save_pretrained(task.folder / family)
        AutoTokenizer.from_pretrained(task.model).save_pretrained(task.folder / family)
    batches = first_batches(task, folder / f"batches-{rank}")
    if not rank:
        task.train("sft", folder / "one, two", steps=2, **RESUMED)
    with joined(folder, rank):
        found = weights(task, folder / "two", batches, slice(rank, None, 2), shard=True)
        # Replies of unlike lengths, so that one rank is still generating when the other is done.
        settings = {"steps": 30, "max_new_tokens": 6, "kl_coef": 0.001, "batch_size": 7}
        trainer = task.train("grpo", folder / "grpo", shard=True, **settings)
        task.train(
            "distill", folder / "distill", shard=True, steps=2, batch_size=3, max_new_tokens=6
        ).evaluate()
        task.train("grpo", folder / "ahead", shard=True, steps=2, max_staleness=1)
        for name in ("two, one", "two, two", "killed"):
            task.train("sft", folder / name, steps=2, **RESUMED)
        for name in ("one, two", "two, two"):
            found[name] = gathered(Trainer.load(folder / name, steps=4).run(quiet=True))
        found["held"] = sum(each.to_local().numel() for each in trainer.algorithm.model.parameters())
        dist.barrier()
        if rank:
            state.save_shards = lambda *_: os._exit(0)
        with pytest.raises((RunError, RuntimeError), match=r"(?i)connection|closed|reset"):
            Trainer.load(folder / "killed", steps=4).run(quiet=True)
    return task, batches, found, trainer


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        with subprocess.Popen([sys.executable, __file__, str(folder)]) as other:
            try:
                results = as_rank(folder, 0)
                assert other.wait(60) == 0
            finally:
                other.kill()
    return folder, *results


def close(found, expected, name=""):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4, msg=lambda text: f"{name}: {text}")


def test_shards_reach_the_weights_of_one_process_and_save_the_same_model(two):
    folder, task, batches, found, _ = two
    for name, expected in weights(task, folder / "one", batches, slice(None)).items():
        close(found[name], expected, name)
        if name not in batches:
            scorer = name == "reward-model"
            saved = (
                load_model(str(folder / each / name / "model"), scorer=scorer) for each in ("two", "one")
            )
            close(*(each.state_dict() for each in saved), name)


def test_a_rank_holds_half_of_the_weights(two):
    *_, found, trainer = two
    assert found["held"] == pytest.approx(trainer.algorithm.model.num_parameters() / 2, rel=0.01)


def test_a_sharded_model_generates_and_learns(two):
    folder, *_, trainer = two
    assert max(logged(folder / "grpo", "log_prob_gap") + logged(folder / "ahead", "log_prob_gap")[:1]) < 1e-4
    assert sum(logged(folder / "grpo", "return")[-3:]) / 3 > logged(folder / "grpo", "return")[0] + 0.3
    with pytest.raises(RunError, match="have ended"):
        trainer.evaluate()


def test_a_run_goes_on_with_another_number_of_processes(two):
    folder, task, _, found, _ = two
    expected = gathered(task.train("sft", folder / "unbroken", steps=4, **RESUMED))
    close(found["one, two"], expected)
    close(found["two, two"], expected)
    close(gathered(Trainer.load(folder / "two, one", steps=4).run(quiet=True)), expected)
    best = (Trainer.load(folder / name, checkpoint="best") for name in ("two, two", "unbroken"))
    close(*map(gathered, best))
    files = [each for each in (folder / "two, two/checkpoint").rglob("*") if each.is_file()]
    assert {each.suffix for each in files} == {".safetensors"}
    assert len(list((folder / "two, two/checkpoint").glob("best-shards*"))) == 1


def test_a_rank_that_dies_in_a_save_leaves_the_checkpoint_before(two):
    folder, _, _, found, _ = two
    trainer = Trainer.load(folder / "killed", steps=4)
    assert trainer.steps == 2
    close(gathered(trainer.run(quiet=True)), found["two, two"])


def test_a_missing_shard_is_named(two, tmp_path):
    run = shutil.copytree(two[0] / "two, two", tmp_path / "run")
    (run / "checkpoint/4/shards/1.safetensors").unlink()
    with pytest.raises(RunError, match=r"1\.safetensors is missing"):
        Trainer.load(run)


if __name__ == "__main__":
    torch.set_num_threads(1)
    as_rank(Path(sys.argv[1]), 1)
