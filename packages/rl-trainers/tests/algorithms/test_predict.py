"""`Trainer.predict`: NumPy in, NumPy out, and the actions that the run's own evaluation takes."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tiny_runs import RUNS, files, tiny  # noqa: F401

import rl_envs
from rl_envs.columns import from_tensordict, map_leaves, take, to_arrays
from rl_trainers import Callback, RunError, Trainer

IN_AN_ENV = [name for name, settings in RUNS.items() if "env" in settings and name != "fqe"]


@pytest.fixture
def create(tmp_path_factory):
    return lambda name, **settings: Trainer.create(name, out=tmp_path_factory.mktemp("run"), **settings)


def shaken(trainer):
    """A new actor often takes one action whatever it sees."""
    generator = torch.Generator().manual_seed(0)
    for weight in trainer.algorithm.actor_policy.parameters():
        weight.data += 0.5 * torch.randn(weight.shape, generator=generator)
    return trainer


def by_agent(grouped, groups):
    return {
        agent: take(grouped[group], np.s_[:, row])
        for group, agents in groups.items()
        for row, agent in enumerate(agents)
        if group in grouped
    }


@pytest.mark.parametrize("name", IN_AN_ENV)
def test_every_algorithm_predicts_what_its_policy_does_in_the_env(name, tiny):  # noqa: F811
    trainer = shaken(tiny(name))
    agent, state = trainer.algorithm, None
    with agent.task.maker(3)() as env:
        rollout = env.seed(0).rollout(12, agent.actor_policy.eval())
    modes = [module.training for module in agent.train().modules()]
    for step in rollout.unbind(1):
        shown = to_arrays(from_tensordict(step))
        observation, mask, action = shown["observation"], shown.get("action_mask"), shown["action"]
        if env.groups:
            observation, action = by_agent(observation, env.groups), by_agent(action, env.groups)
            mask = mask and by_agent(mask, env.groups)
        elif "player" in shown:
            observation = {"observation": observation, "player": shown["player"]}
        elif "target_return" in shown:
            observation = {"observation": observation, "earned": -shown["target_return"]}
        found, state = trainer.predict(observation, state, shown["is_init"], action_masks=mask)
        map_leaves(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5, strict=True), action, found)
        trainer.predict(observation, state, deterministic=False, action_masks=mask)
    assert [module.training for module in agent.modules()] == modes


class Odd(gymnasium.Env):
    """Pays for saying the first part of the observation."""

    observation_space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 1, (2,), np.float64)])
    action_space = spaces.Dict(say=spaces.Discrete(3, start=-1), bits=spaces.MultiBinary(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(-1, 2)), self.np_random.random(2)
        return self.shown, {}

    def step(self, action):
        assert action in self.action_space
        return self.shown, float(action["say"] == self.shown[0]), True, False, {}


def test_observations_and_actions_have_the_form_of_the_envs_spaces(create):
    trainer, env = create("a2c", env=Odd, steps=1600, rollout_steps=4, lr=0.01).run(quiet=True), Odd()
    for seed in range(8):
        action, state = trainer.predict(env.reset(seed=seed)[0])
        assert (env.step(action)[1], state) == (1, None)
    said = trainer.predict((np.array([1, -1, 0]), np.full((3, 2), 0.5)))[0]["say"]
    assert said.tolist() == [1, -1, 0]


def test_a_batch_of_one_stays_a_batch(create):
    trainer = create("sac", env="Pendulum-v1")
    assert trainer.predict([1, 0, 0])[0].shape == (1,)
    assert trainer.predict(np.zeros((1, 3)))[0].shape == (1, 1)


def test_memory_lies_in_the_state_and_an_episode_start_clears_it(create):
    trainer, seen = shaken(create("ppo", env="Pendulum-v1", memory="gru")), np.full((2, 3), 0.1)
    trainer.algorithm.actor_policy.actor.network.layers[-1].weight.data *= 0.01
    first, state = trainer.predict(seen)
    before = map_leaves(np.copy, state)
    second, _ = trainer.predict(seen, state, episode_start=np.array([True, False]))
    assert second[0] == first[0]
    assert second[1] != first[1]
    np.testing.assert_equal(state, before)
    with pytest.raises(ValueError, match="state is that of 2 env"):
        trainer.predict(seen[0], state)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_samples_vary_and_obey_a_mask_that_the_env_itself_does_not_give(name, create):
    trainer, seen = create(name, env="Acrobot-v1"), np.zeros((200, 6))
    masks = np.tile([1, 0, 1], (200, 1))
    assert len(set(trainer.predict(seen)[0])) == 1
    assert set(trainer.predict(seen, deterministic=False)[0]) == {0, 1, 2}
    assert set(trainer.predict(seen, deterministic=False, action_masks=masks)[0]) == {0, 2}
    assert trainer.predict(seen[0], action_masks=[False, True, False])[0] == 1


def test_agents_that_are_absent_get_no_action(create):
    trainer = create("ippo", env="probe/TeamCue")
    with rl_envs.make("probe/TeamCue") as env:
        ((group, agents), *_), seen = env.groups.items(), env.reset(0)["observation"]
    assert list(trainer.predict({agents[-1]: seen[group][0, -1].numpy()})[0]) == [agents[-1]]
    with pytest.raises(ValueError, match="should be a dict by agent"):
        trainer.predict({"nobody": 0})


def test_predicting_in_a_callback_sees_the_present_weights_and_changes_nothing(create):
    class Peek(Callback):
        actions = ()

        def on_log(self, trainer, row):
            self.actions += (trainer.predict([1.0, 0.0, 0.0])[0].item(),)

    settings = {"env": "Pendulum-v1", "steps": 96, "num_envs": 2, "rollout_steps": 16, "log_every": 32}
    watched = create("a2c", **settings).run(quiet=True, callbacks=[peek := Peek()])
    alone = create("a2c", **settings).run(quiet=True)
    assert len(set(peek.actions)) == 3
    torch.testing.assert_close(watched.algorithm.state_dict(), alone.algorithm.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation": np.zeros(3)}, r"has shape \[3\], but the policy takes \[4\], or \[envs, 4\]"),
        ({"observation": (np.zeros(4), {})}, "as `reset` returns it"),
        ({"observation": [0, 0, 0, np.nan]}, "NaN"),
        ({"observation": "cart"}, "should be numbers"),
        ({"action_masks": [1, 0, 1]}, "need 2 flags"),
        ({"action_masks": [0, 2]}, "1 for a legal action"),
        ({"state": (np.zeros(2),)}, "what predict returned"),
    ],
)
def test_bad_input_is_named(arguments, message, create):
    with pytest.raises(ValueError, match=message):
        create("ppo", env="CartPole-v1").predict(**{"observation": np.zeros(4)} | arguments)


def test_a_run_without_a_policy_says_so(tiny):  # noqa: F811
    with pytest.raises(RunError, match="learns no policy"):
        tiny("fqe").predict(np.zeros(3))


@pytest.mark.heavy
@pytest.mark.parametrize("memory", ["none", "lstm"])
def test_stable_baselines3_trains_us_on_its_vec_env_and_evaluates_us(memory, create):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    trainer = create("ppo", env=make_vec_env("CartPole-v1", 4), steps=8192, memory=memory).run(quiet=True)
    assert evaluate_policy(trainer, make_vec_env("CartPole-v1", 3), n_eval_episodes=3)[0] > 100
    assert evaluate_policy(trainer, gymnasium.make("CartPole-v1"), 2, warn=False)[0] > 100


def test_a_module_that_is_replaced_or_hooked_between_calls_takes_effect(create):
    trainer, observation = create("sac", env="Pendulum-v1"), np.ones(3, np.float32)
    before = [trainer.predict(observation)[0] for _ in range(4)][-1]
    layer = next(m for m in trainer.algorithm.actor_policy.modules() if isinstance(m, torch.nn.Linear))
    weight, layer.weight = layer.weight, torch.nn.Parameter(-layer.weight.detach())
    assert trainer.predict(observation)[0] != pytest.approx(before)
    layer.weight = weight
    assert trainer.predict(observation)[0] == pytest.approx(before)
    policy, calls = trainer.algorithm.actor_policy, []
    policy.register_forward_hook(lambda *_: calls.append(1))
    assert [trainer.predict(observation)[0] for _ in range(4)][-1] == pytest.approx(before, abs=1e-5)
    assert len(calls) == 4


def test_a_module_that_keeps_itself_in_eval_mode_stays_so_in_a_sampled_step(create):
    modes = []

    class Frozen(torch.nn.Module):
        def train(self, mode=True):
            return super().train(False)

        def forward(self, x):
            modes.append(self.training)
            return x

    trainer = create("sac", env="Pendulum-v1")
    layers = next(m for m in trainer.algorithm.behaviour.modules() if isinstance(m, torch.nn.Sequential))
    layers.append(Frozen().eval())
    trainer.predict(np.ones(3, np.float32), deterministic=False)
    assert modes == [False]
