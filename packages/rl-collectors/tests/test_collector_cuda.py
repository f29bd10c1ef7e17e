from functools import partial

import pytest
import torch
from collector_parts import Counting, Reporter, same, stored

from rl_collectors import Collector, EpsilonGreedy, evaluate

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("storage", [None, "cpu", "cuda"])
@pytest.mark.parametrize("acting", [None, "cpu", "cuda"])
@pytest.mark.parametrize("learner", ["cpu", "cuda"])
@pytest.mark.parametrize("env", ["cpu", "cuda"])
def test_env_learner_actor_and_storage_may_each_be_anywhere(env, learner, acting, storage):
    policy, make = Reporter().to(learner), partial(Counting, device=env)
    with Collector(
        make, policy, 9, random_frames=3, policy_device=acting, storage_device=storage
    ) as collector:
        next(collector)
        policy.set(2)
        collector.update_weights()
        batch = next(collector)
    assert {leaf.device.type for leaf in batch.values(True, True)} == {storage or env}
    assert policy.parameter.device.type == learner
    assert (batch["action"] == 2).all()
    assert torch.equal(batch["memory"], batch["observation"][..., 2])


@pytest.mark.cuda(real=True)
def test_workers_on_either_device_get_a_gpu_learners_weights_and_resume():
    policy = Reporter().cuda()
    envs = [partial(Counting, device="cuda"), Counting]
    with Collector(envs, policy, 12, workers=2, policy_device=["cuda", "cpu"], seed=0) as collector:
        next(collector)
        policy.set(2)
        collector.update_weights()
        state = stored(collector.state_dict())
        batch = next(collector)
        collector.load_state_dict(state)
        assert same(batch, next(collector))
    assert batch["action"].is_cpu
    assert (batch["action"] == 2).all()


def test_episodes_exploration_and_evaluation_with_an_env_on_the_gpu():
    make = partial(Counting, device="cuda")
    explorer = EpsilonGreedy(Reporter(), Counting().action_spec, 0.5).cuda()
    with Collector(make, explorer, 9, episodes=True) as collector:
        assert next(collector)["mask"].is_cuda
        collector.load_state_dict(stored(collector.state_dict()))
        assert next(collector)["mask"].is_cuda
    before = torch.cuda.get_rng_state()
    assert (
        evaluate(make(), explorer, 3, seed=0).lengths
        == evaluate(Counting(), explorer, 3, 0).lengths
        == [3, 4, 6]
    )
    assert torch.equal(torch.cuda.get_rng_state(), before)
