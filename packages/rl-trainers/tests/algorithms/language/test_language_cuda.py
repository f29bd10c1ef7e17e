import statistics

import pytest
import torch
from colour_task import ColourTask, learned, logged

from rl_trainers import Trainer

pytestmark = pytest.mark.cuda
DEVICE = "cuda"


@pytest.fixture
def task(tmp_path):
    return ColourTask(tmp_path / "task")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "algorithm", ["grpo", "token-ppo", "expert-iteration", "dpo", "reward-model", "ilql"]
)
@pytest.mark.cuda(real=True)
def test_each_algorithm_learns_on_a_gpu_and_evaluates_on_a_cpu(task, tmp_path, algorithm, precision):
    task.train(algorithm, tmp_path / "run", steps=60, device=DEVICE, precision=precision)
    assert statistics.fmean(Trainer.load(tmp_path / "run", device="cpu").evaluate()) > 0.8


def test_a_gpu_takes_the_steps_that_a_cpu_does(task, tmp_path):
    settings = {"steps": 2, "lora_rank": 0, "optimizer": "sgd", "lr": 0.1, "gradient_checkpointing": True}
    gpu = task.train("sft", tmp_path / "gpu", device=DEVICE, **settings)
    cpu = task.train("sft", tmp_path / "cpu", **settings)
    torch.testing.assert_close(learned(gpu), learned(cpu), atol=1e-4, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("engine_device", [DEVICE, "cpu"])
@pytest.mark.cuda(real=True)
def test_an_engine_that_generates_ahead_gets_the_weights(task, tmp_path, engine_device):
    settings = {"device": DEVICE, "max_staleness": 1, "engine_options": {"device": engine_device}}
    run = task.train("grpo", tmp_path / "run", steps=40, **settings).path
    assert logged(run, "log_prob_gap")[0] < 1e-3
    assert statistics.fmean(logged(run, "return")[-3:]) > 0.4


@pytest.mark.parametrize("lora_rank", [0, 8])
@pytest.mark.cuda(real=True)
def test_a_model_that_is_sharded_over_nccl_learns_and_resumes(task, tmp_path, lora_rank):
    settings = {"device": DEVICE, "precision": "bfloat16", "lora_rank": lora_rank, "kl_coef": 0.001}
    address = (tmp_path / "group").as_uri()
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", init_method=address, rank=0, world_size=1)
    try:
        task.train("grpo", tmp_path / "run", steps=20, shard=True, **settings)
        assert Trainer.load(tmp_path / "run", steps=60).run(quiet=True).algorithm._sharded
    finally:
        torch.distributed.destroy_process_group()
    assert statistics.fmean(Trainer.load(tmp_path / "run", device="cpu").evaluate()) > 0.8
