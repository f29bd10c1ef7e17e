"""A host simulator gives the same steps whatever the device, so each chain is compared with its CPU run."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rl_envs import make
from rl_envs import transforms as T
from rl_specs import Categorical

pytestmark = pytest.mark.cuda
DEVICE = "cuda"

CHAINS = {
    "values": lambda: [
        T.Scale([1, 2, 3], 1),
        T.Clip(-2, 2),
        T.Cast(torch.float64),
        T.Sign(),
        T.CheckFinite(),
    ],
    "running": lambda: [T.Normalize(), T.NormalizeReward(), T.EpisodeStatistics(), T.TargetReturn(5)],
    "keys": lambda: [T.Hash(), T.Defaults({"task": 1.0}), T.Concatenate(["observation", "task"])],
    "history": lambda: [T.MaxPool(), T.Repeat(2), T.FrameStack(3), T.Flatten()],
    "goal": lambda: [T.GoalDistance(torch.ones(3), progress=True), T.RescaleAction(), T.Chunk(2)],
    "discrete": lambda: [
        T.DiscretizeAction(5, joint=True),
        T.Skip(lambda state: state["observation"][:, 2] > 0.5),
    ],
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_gives_on_the_device_what_it_gives_on_the_cpu(name):
    def rollout(device):
        env = make("Pendulum-v1", 3, seed=0, device=device, transforms=[T.StepLimit(5), *CHAINS[name]()])
        steps = env.rollout(12, lambda state: state.set("action", env.action_spec.zero((3,)) + 1))
        env.specs.step.assert_is_in(steps["next"])
        return steps

    there = rollout(DEVICE)
    assert {leaf.device.type for leaf in there.values(True, True)} == {DEVICE}
    torch.testing.assert_close(there.cpu().to_dict(), rollout("cpu").to_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "transform",
    [
        T.Resize((8, 13)),
        T.Resize(40, "bilinear"),
        T.Grayscale(),
        T.Crop(5),
        T.ToFloat(),
        T.Encode(nn.Conv2d(3, 4, 5, 5)),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_stored_images_are_transformed_on_the_device(transform):
    batch = TensorDict(observation=torch.randint(256, (4, 21, 30, 3), dtype=torch.uint8), batch_size=[4])
    here, there = transform(batch)["observation"], transform(T.ToDevice(DEVICE)(batch))["observation"]
    assert there.device.type == DEVICE
    torch.testing.assert_close(there.cpu(), here, rtol=0, atol=1 if here.dtype == torch.uint8 else 0.01)


def test_random_transforms_draw_on_the_device():
    chain = [T.Opponent(player=None), T.Defaults({"skill": Categorical(4)}), T.Timing()]
    games = make("native/TicTacToe", 500, seed=0, device=DEVICE, transforms=chain).rollout(20)["next"]
    assert float(games["reward"][games["done"]].mean()) == pytest.approx(0, abs=0.08)
    assert games["skill"].unique().tolist() == [0, 1, 2, 3]
    state = make("native/Catch", 64, seed=0, device=DEVICE, scale=1, transforms=[T.NoopStart(3)]).reset()
    assert state["observation"][:, :5].sum((2, 3)).argmax(1).unique().tolist() == [1, 2, 3]


def test_statistics_move_between_devices():
    there, here = (
        make("native/Pendulum-v1", 4, device=each, transforms=[T.Normalize()]) for each in (DEVICE, "cpu")
    )
    there.rollout(9)
    here.load_statistics(there.statistics())
    batch = TensorDict(observation=torch.ones(1, 3), batch_size=[1])
    torch.testing.assert_close(*(env.transforms[0](batch)["observation"] for env in (here, there)))
