import pytest
import torch
from tensordict import TensorDict

import rl_envs
from rl_collectors import Collector, EpsilonGreedy, GaussianNoise, Linear, OrnsteinUhlenbeck
from rl_specs import Bounded, Categorical, Composite, OneHot, Unbounded

COUNT = 20_000
MIXED = Composite(kind=Categorical(1000), move=Composite(force=Bounded(-10.0, 10.0, (2,))))


def act(explorer, spec, **entries):
    """The explorer's output for a policy that returns zeros in a TensorDict of its own."""
    explorer.policy = lambda state: TensorDict({"action": spec.zero((COUNT,))}, [COUNT])
    return explorer(TensorDict({"is_init": torch.zeros(COUNT, dtype=torch.bool), **entries}, [COUNT]))


def test_linear_schedule_waits_decays_and_stays():
    schedule = Linear(1.0, 0.2, frames=100, delay=50)
    assert [schedule(frames) for frames in (0, 50, 100, 150, 999)] == pytest.approx([1, 1, 0.6, 0.2, 0.2])
    assert [Linear(1.0, 0.0, frames=0, delay=5)(frames) for frames in (4, 5)] == [1, 0]


def test_schedule_position_is_in_the_state_dict():
    learner, worker = (EpsilonGreedy(None, Categorical(2), Linear(1.0, 0.0, 100)) for _ in range(2))
    learner.set_frames(25)
    worker.load_state_dict(learner.state_dict())
    assert worker.amount == 0.75


def test_epsilon_greedy_is_uniform_over_legal_actions():
    spec, mask = Categorical(4), torch.tensor([True, False, True, True]).expand(COUNT, 4)
    action = act(EpsilonGreedy(None, spec, 0.3), spec, action_mask=mask)["action"]
    assert (action.bincount() / COUNT).tolist() == pytest.approx([0.8, 0, 0.1, 0.1], abs=0.01)
    assert not (action == 1).any()


def test_epsilon_greedy_keeps_one_hot_actions_whole():
    spec = OneHot(3)
    state = TensorDict({"is_init": torch.ones(500, dtype=torch.bool), "action": spec.rand((500,))}, [500])
    assert spec.is_in(EpsilonGreedy(None, spec, 0.5)(state)["action"])


def test_epsilon_greedy_tosses_one_coin_for_a_composite():
    mask = TensorDict({"kind": (torch.arange(1000) == 7).expand(COUNT, 1000)}, [COUNT])
    action = act(EpsilonGreedy(None, MIXED, 0.5), MIXED, action_mask=mask)["action"]
    assert action["kind"].unique().tolist() == [0, 7]
    assert torch.equal(action["kind"] == 7, (action["move", "force"] != 0).all(-1))


def test_agents_can_explore_independently():
    spec = Composite(team=Categorical(1000, (2,)))
    explored = act(EpsilonGreedy(None, spec, 0.5, per_agent=True), spec)["action", "team"] != 0
    assert explored.all(-1).float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_gaussian_noise_scales_with_the_range_and_spares_discrete_entries():
    action = act(GaussianNoise(None, MIXED, 0.1), MIXED)["action"]
    assert action["move", "force"].std().item() == pytest.approx(1.0, rel=0.02)
    assert (action["kind"] == 0).all()


@pytest.mark.parametrize("spec", [Unbounded((1,)), Bounded(-5.0, torch.inf, (1,))], ids=str)
def test_gaussian_noise_is_absolute_where_the_range_is_infinite(spec):
    assert act(GaussianNoise(None, spec, 0.3), spec)["action"].std().item() == pytest.approx(0.3, rel=0.02)


def test_noisy_actions_stay_within_bounds():
    spec = Bounded(-1.0, 2.0, (1,))
    action = act(GaussianNoise(None, spec, 5.0), spec)["action"]
    assert (action.min(), action.max()) == (-1, 2)


def test_ornstein_uhlenbeck_decays_across_batches_and_restarts_with_each_episode():
    def make():
        return rl_envs.make("Pendulum-v1", num_envs=16, max_episode_steps=50)

    explorer = OrnsteinUhlenbeck(lambda s: s.set("action", torch.zeros(16, 1)), make().action_spec, 0.01, 0.2)
    rollout = torch.cat(list(Collector(make, explorer, 16 * 3, 16 * 120, seed=0)), 1)
    noise = rollout["action"][..., 0] / 0.02
    before = torch.where(rollout["is_init"], 0.0, noise.roll(1, 1))
    assert torch.allclose(rollout["noise"][..., 0], before, atol=1e-5)
    assert ((noise * before).sum() / before.square().sum()).item() == pytest.approx(0.8, abs=0.04)
    assert (noise - 0.8 * before).std().item() == pytest.approx(1.0, abs=0.05)


def test_ornstein_uhlenbeck_carries_noise_for_each_continuous_entry():
    noise = TensorDict({("move", "force"): torch.ones(COUNT, 2)}, [COUNT])
    output = act(OrnsteinUhlenbeck(None, MIXED, 0.01, theta=0.5), MIXED, noise=noise)
    assert output["next", "noise", "move", "force"].mean().item() == pytest.approx(0.5, abs=0.02)
    assert torch.allclose(output["action", "move", "force"], 0.1 * output["next", "noise", "move", "force"])


def test_log_probability_of_the_unperturbed_action_is_removed():
    state = TensorDict({"is_init": [True], "action": [0], "log_prob": [0.0]}, [1])
    assert "log_prob" not in EpsilonGreedy(None, Categorical(2))(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EpsilonGreedy(None, Categorical(2), 1.5), "between 0 and 1"),
        (lambda: EpsilonGreedy(None, 0.1), "action_spec"),
        (lambda: GaussianNoise(None, Categorical(2)), "Use EpsilonGreedy"),
        (lambda: GaussianNoise(None, MIXED, -1.0), "negative"),
        (lambda: OrnsteinUhlenbeck(None, MIXED, theta=2.0), "theta"),
        (lambda: Linear(1.0, 0.0, -1), "negative"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
