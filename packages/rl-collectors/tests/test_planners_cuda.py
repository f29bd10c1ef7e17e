"""Planning in an env on a GPU."""

import pytest
import torch

import rl_envs
from rl_collectors import CEM, MPPI, evaluate

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("planner", [CEM, MPPI])
@pytest.mark.parametrize(("name", "horizon", "target"), [("Pendulum-v1", 20, -300), ("Catch", 6, 0.9)])
@pytest.mark.cuda(real=True)
def test_planners_solve_native_envs_on_the_device(planner, name, horizon, target):
    env = rl_envs.make(f"native/{name}", num_envs=32, device="cuda")
    assert evaluate(env, planner(env, horizon=horizon, candidates=512), 32, seed=0).mean_return > target


def test_a_spec_on_the_host_follows_the_state_to_the_device():
    env = rl_envs.make("native/Pendulum-v1", num_envs=4, device="cuda", seed=0)
    spec = env.action_spec.to("cpu")
    planner = CEM(
        lambda observation, action: (observation, -(action - 1).abs()), spec, horizon=1, iterations=6
    )
    action = env.rollout(2, planner)["action"]
    torch.testing.assert_close(action, torch.ones_like(action), atol=0.05, rtol=0)
