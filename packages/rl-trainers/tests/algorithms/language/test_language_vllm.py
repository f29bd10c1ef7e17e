"""grpo with a real vLLM, in this process, as a Ray replica and as a server: `nox -s vllm`."""

import statistics
import subprocess
import sys

import pytest
from colour_task import ColourTask, logged
from vllm_server import served

from rl_trainers import RunError

pytestmark = pytest.mark.heavy
VLLM = {"engine": "vllm", "engine_options": {"enforce_eager": True}}


@pytest.fixture
def cluster(ray_environment):
    import ray

    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=10**8)
    yield
    ray.shutdown()


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("replicas", [0, 1])
def test_vllm_follows_the_learner_while_it_generates_ahead(tmp_path, request, replicas):
    if replicas:
        request.getfixturevalue("cluster")
    settings = {"steps": 25, "max_staleness": 1, "replicas": replicas, **VLLM}
    require_learning(ColourTask(tmp_path).train("grpo", tmp_path / "run", **settings).path)


def require_learning(run):
    assert logged(run, "log_prob_gap")[0] < 0.01
    # These are the rewards of vLLM's own samples, so they rise only if the weights reach it.
    returns = logged(run, "return")
    assert statistics.fmean(returns[-3:]) > returns[0] + 0.3


@pytest.mark.timeout(1200)
def test_a_server_follows_one_learner_by_its_adapter_and_two_sharded_ones_by_their_weights(tmp_path):
    task = ColourTask(tmp_path, tied=False)  # A server on a CPU keeps its old copy of a tied output layer.
    with served(task.model, "--dtype=float32", "--enable-lora") as url:
        require_learning(task.train("grpo", tmp_path / "one", steps=25, servers=[url]).path)
        assert max(logged(tmp_path / "one", "log_prob_gap")) < 0.01
        other = task.train("sft", tmp_path / "sft", steps=60, lora_rank=0).path / "model"
        with pytest.raises(RunError, match="does not hold the same weights"):
            task.train("grpo", tmp_path / "other", steps=1, servers=[url], model=other)
        require_learning(under_torchrun(task, tmp_path / "two", servers=url, shard="true", lora_rank=0))
        assert max(logged(tmp_path / "two", "log_prob_gap")) < 0.01


@pytest.mark.timeout(1200)
def test_each_process_of_torchrun_has_an_engine_of_its_own(tmp_path):
    flags = {"engine": "vllm", "engine_options": "{enforce_eager: true}", "shard": "true"}
    run = under_torchrun(ColourTask(tmp_path), tmp_path / "run", lora_rank=0, **flags)
    require_learning(run)
    assert max(logged(run, "log_prob_gap")) < 0.01


def under_torchrun(task, out, **changes):
    settings = task.settings("grpo", steps=25, out=out, **changes)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *torchrun, "-m", "rl_trainers", "train", "grpo", *flags], check=True)
    return out
