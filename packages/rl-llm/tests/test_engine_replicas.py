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
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
    yield
    ray.shutdown()


@pytest.fixture(scope="module", params=["broadcast", "files"])
def engine(request, cluster):
    with Replicas(make_engine, 2, sync=request.param, part_size=2) as replicas:
        yield replicas


class TestReplicas(EngineContract):
    def test_work_is_spread_in_order_without_cutting_a_group(self, engine):
        prompts, greedy = [[5]] * 3 + [[6], [7], [8], [9]], Sampling(4, temperature=0)
        assert engine._parts(prompts) == [slice(0, 3), slice(3, 5), slice(5, 7)]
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
