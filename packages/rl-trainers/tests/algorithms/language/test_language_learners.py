"""Two learner processes against one. This process is the first, and this file run as a script the second."""

import subprocess
import sys
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from colour_task import ColourTask, learned, logged

from rl_trainers import Trainer

SGD = {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": None}
ONLINE = {"grpo": {"loss": "dapo"}, "token-ppo": {}, "expert-iteration": {}}
# Replies of one to four tokens, and an odd batch: the learners' token counts differ.
UNEVEN = [{"prompt": "a sky", "completion": "blue " * count} for count in range(1, 5)] * 2


@contextmanager
def joined(folder, rank):
    address, timeout = (folder / "group").as_uri(), timedelta(seconds=280)
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2, timeout=timeout)
    try:
        yield
    finally:
        dist.destroy_process_group()


def first_batches(task, out):
    batches = {}
    for name, changes in ONLINE.items():
        with closing(task.create(name, out / name, batch_size=3, **changes).algorithm.source()) as source:
            batches[name] = next(source.advance())
    return batches


def weights(task, out, batches, share):
    """Of each algorithm after the same data, of which this learner has `share`."""
    found = {}
    for name, changes in {"sft": {"dataset": task.write("uneven", UNEVEN)}, "dpo": {}, "ilql": {}}.items():
        found[name] = learned(task.train(name, out / name, steps=2, **SGD, **changes, batch_size=3))
    for name, batch in batches.items():
        trainer = task.create(name, out / name, batch_size=3, **SGD, **ONLINE[name])
        assert list(trainer.algorithm.update(batch[share]))[-1]["grad_norm"] > 0.01
        found[name] = learned(trainer)
    return found


def as_learner(folder, rank):
    task = ColourTask(folder / f"task-{rank}")
    batches = first_batches(task, folder / f"batches-{rank}")
    with joined(folder, rank):
        found = weights(task, folder / "two", batches, slice(rank, None, 2))
        task.train("grpo", folder / "run", steps=1, batch_size=3, minibatches=9)
        found["run"] = learned(Trainer.load(folder / "run", steps=2).run(quiet=True))
        both = [None, None]
        dist.all_gather_object(both, found)
    return task, batches, both


def test_two_learners_take_the_steps_that_one_would(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with subprocess.Popen([sys.executable, __file__, str(tmp_path)]) as other:
        try:
            task, batches, (first, second) = as_learner(tmp_path, 0)
            assert other.wait(60) == 0
        finally:
            other.kill()
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for name, expected in weights(task, tmp_path / "one", batches, slice(None)).items():
        torch.testing.assert_close(first[name], expected, atol=1e-5, rtol=1e-4)
    assert logged(tmp_path / "two/sft", "sft_loss") == pytest.approx(logged(tmp_path / "one/sft", "sft_loss"))
    assert logged(tmp_path / "run", "episodes") == [24, 48]


if __name__ == "__main__":
    torch.set_num_threads(1)
    as_learner(Path(sys.argv[1]), 1)
