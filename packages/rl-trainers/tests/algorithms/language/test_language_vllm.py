"""grpo with a real vLLM, in this process and as a Ray replica: `nox -s vllm`."""

import statistics

import pytest
from colour_task import ColourTask, logged

pytestmark = pytest.mark.heavy
VLLM = {"engine": "vllm", "engine_options": {"enforce_eager": True, "gpu_memory_utilization": 0.2}}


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
    trainer = ColourTask(tmp_path).train("grpo", tmp_path / "run", **settings)
    assert logged(trainer.path, "log_prob_gap")[0] < 0.01
    # These are the rewards of vLLM's own samples, so they rise only if the weights reach it.
    returns = logged(trainer.path, "return")
    assert statistics.fmean(returns[-3:]) > returns[0] + 0.3
