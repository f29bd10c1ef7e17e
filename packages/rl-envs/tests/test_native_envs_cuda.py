import pytest
import torch

from rl_envs import check_env, make, native, probes
from rl_envs.columns import to_device
from rl_specs import Bounded

pytestmark = pytest.mark.cuda
DEVICE = "cuda"

OPTIONS = {
    "native/Model": {
        "model": lambda observation, action: (observation + action, -observation.square().sum(-1)),
        "starts": torch.arange(10.0).reshape(5, 2),
        "action_spec": Bounded(-1.0, 1.0, (2,)),
        "max_steps": 4,
    },
    "native/Bandit": {"features": torch.eye(5), "labels": [0, 1, 2, 1, 0]},
    "probe/TeamCue": {"masked": True, "delay": 2, "absent": True, "action": "multi-discrete"},
    "probe/Cue": {"masked": True, "delay": 2, "action": "hybrid", "observation": "dict"},
}
# Chess runs on the host whatever the device.
IDS = [f"native/{name}" for name in native.ENVS if name != "Chess"] + [
    f"probe/{name}" for name in probes.ENVS
]


@pytest.mark.parametrize("id", IDS)
def test_envs_run_and_resume_on_the_device(id):
    env, other = (make(id, 8, seed=seed, device=DEVICE, **OPTIONS.get(id, {})) for seed in (0, 1))
    env.rollout(7)
    other.load_state_dict(env.state_dict())
    rollout = env.rollout(30)
    assert {leaf.device.type for leaf in rollout.values(True, True)} == {DEVICE}
    assert (rollout == other.rollout(30)).all()
    check_env(env, steps=20)


@pytest.mark.parametrize("name", [name for name in native.ENVS if name not in ("Chess", "Model", "Bandit")])
def test_dynamics_equal_those_on_the_cpu(name):
    here, there = make(f"native/{name}", 256, seed=0), make(f"native/{name}", device=DEVICE)
    here.rollout(12)
    state = here.full_state
    action = here.action_spec.rand((256,), mask=state.get("action_mask"))
    result = there.transition(to_device(state, DEVICE), action.to(DEVICE))
    torch.testing.assert_close(result, here.transition(state, action), check_device=False)


def test_pendulum_is_differentiable_on_the_device():
    def total(gain):
        env = make("native/Pendulum-v1", 4, seed=0, device=DEVICE)
        steps = env.rollout(
            10, lambda state: state.set("action", gain * state["observation"][:, 1:2]), grad=True
        )
        return steps["next", "reward"].double().sum()

    gain = torch.tensor(0.5, device=DEVICE, requires_grad=True)
    total(gain).backward()
    assert float(gain.grad) == pytest.approx(float(total(0.51) - total(0.49)) / 0.02, rel=0.02, abs=0.02)
