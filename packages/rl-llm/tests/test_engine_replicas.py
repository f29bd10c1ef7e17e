import socket

import pytest
from engine_contract import EngineContract
from small_models import letter_tokenizer, small_model

from rl_llm import merged_weights
from rl_llm.engines import Replicas, Sampling, TransformersEngine

# Each replica imports transformers, which takes seconds.
pytestmark = pytest.mark.heavy


def make_engine():
    return TransformersEngine(small_model(), letter_tokenizer())


@pytest.fixture(scope="module")
def cluster(ray_environment):
    import ray

    with pytest.raises(RuntimeError, match="none is started for you"):
        Replicas(make_engine, 1)
    ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=10**8)
    yield
    ray.shutdown()


@pytest.fixture(scope="module", params=["broadcast", "files"])
def engine(request, cluster):
    with Replicas(make_engine, 2, sync=request.param, part_size=2) as replicas:
        yield replicas


class TestReplicas(EngineContract):
    def test_work_is_spread_and_comes_back_in_order(self, engine):
        prompts, greedy = [[5]] * 3 + [[6], [7], [8], [9]], Sampling(4, temperature=0)
        found, expected = engine.generate(prompts, greedy), make_engine().generate(prompts, greedy)
        assert [each.tokens for each in found] == [each.tokens for each in expected]

    def test_refused_weights_raise_and_leave_the_channel_usable(self, engine):
        with pytest.raises(ValueError, match="no parameter"):
            engine.load_weights(merged_weights(small_model("gpt2")))
        engine.load_weights(merged_weights(small_model()))
        self.test_scores_and_logits(engine)


def test_more_replicas_than_the_cluster_holds_are_refused(cluster):
    with pytest.raises(ValueError, match="3 replicas need 3 CPUs"):
        Replicas(make_engine, 3)


@pytest.mark.parametrize(("learners", "other"), ["01", "10"])
def test_no_replica_lands_on_the_learners_gpu(cluster, learners, other):
    """Ray hands out the ids of GPUs that it was told of, whether or not they exist."""
    import ray

    options = {"num_gpus": 1, "num_cpus": 0, "avoid": [(socket.gethostname(), learners)]}
    with Replicas(make_engine, 1, **options) as replicas:
        assert ray.get(replicas._actors[0].gpus.remote()) == [(socket.gethostname(), other)]
    with pytest.raises(ValueError, match="need 2 GPUs, but the cluster has 1 beside the learner's"):
        Replicas(make_engine, 2, **options)
