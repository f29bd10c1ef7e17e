import copy
import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import rl_trainers
from rl_envs.native.catch import Catch
from rl_trainers.algorithms.online.ppo import PPO
from rl_trainers.cli import main


class Walk(gymnasium.Env):
    """A noisy walk that is cut after `limit` steps. It is healthy unless given a `fault`."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def __init__(self, fault=None, scale=1.0, limit=30, falls=0.0):
        self.fault, self.scale, self.limit, self.falls = fault, scale, limit, falls
        self.place = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.fault == "seed" else seed)
        self.time, self.place[:] = 0, self.np_random.uniform(-1, 1, 2)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        if self.fault == "raises":
            raise KeyError("joint")
        self.place[:] = np.clip(self.place + self.np_random.normal(0.2 * action - 0.1, 0.3, 2), -1, 1)
        late, fell = self.time == self.limit, self.np_random.random() < self.falls
        ends = {"limit": (late or fell, False), "both": (late, late), "clock": (late, False)}
        reward = np.nan if self.fault == "nan" else self.scale * self.place[0]
        return self.observe(), reward, *ends.get(self.fault, (fell, late)), {}

    def observe(self):
        if self.fault == "clock":
            self.place[1] = self.time / self.limit
        changed = {"alias": self.place, "bounds": 3 * self.place, "shape": self.place[:1].copy()}
        return changed.get(self.fault, self.place.copy())


class Overwriting(Catch):
    def transition(self, state, action):
        result = super().transition(state, action)
        return result | {"observation": state["observation"].copy_(result["observation"])}


WALK = f"{__name__}:Walk"


@pytest.fixture
def doctor(capsys):
    def examine(*words, steps=125):
        capsys.readouterr()
        status = main(["doctor", *map(str, words), "--steps", str(steps), "--json"])
        result = json.loads(capsys.readouterr().out)
        assert status == bool(result["problems"])
        return result["problems"], {f["check"]: f"{f['verdict']}: {f['text']}" for f in result["findings"]}

    return examine


@pytest.mark.parametrize(
    ("options", "check", "words"),
    [
        ("{fault: bounds}", "specs", "outside its spec"),
        ("{fault: shape}", "specs", "but the env declares numbers of shape (2,)"),
        ("{fault: raises}", "specs", "KeyError: 'joint'"),
        ("{fault: seed}", "seeding", "Two runs with one seed differ"),
        ("{fault: alias}", "aliasing", "changes it in place"),
        ("{scale: 1000}", "reward scale", "Divide them by about 1,000"),
        ("{scale: 1.0e-5}", "reward scale", "Multiply them by about 100,000"),
        ("{fault: limit}", "time limits", "reached step 30"),
        ("{fault: both}", "time limits", "reported as a termination"),
        ("{fault: limit, falls: 0.03}", "time limits", "reached step 30"),
    ],
)
def test_an_envs_fault_is_named_and_nothing_else(doctor, options, check, words):
    problems, said = doctor("--env", WALK, "--env-options", options)
    assert problems == [check]
    assert words in said[check]


def test_a_nan_reward_and_a_batched_env_that_overwrites_are_named(doctor):
    assert "'reward' is NaN" in doctor("--env", WALK, "--env-options", "{fault: nan}")[1]["specs"]
    assert doctor("--env", f"{__name__}:Overwriting")[0] == ["aliasing"]


def test_an_end_that_the_agent_can_see_coming_is_only_noted(doctor):
    problems, said = doctor("--env", WALK, "--env-options", "{fault: clock}")
    assert problems == []
    assert said["time limits"].startswith("note: All 16 episodes that reached step 30")


HEALTHY = [WALK, "CartPole-v1", "FrozenLake-v1", "native/Catch", "native/TicTacToe", "probe/TeamCue"]
MORE_HEALTHY = """Pendulum-v1 MountainCar-v0 MountainCarContinuous-v0 Acrobot-v1 Blackjack-v1 CliffWalking
    Hopper-v5 Reacher-v5 HalfCheetah-v5 native/CartPole-v1 native/Pendulum-v1 native/ConnectFour probe/Cue
    Taxi probe/BitFlip probe/PointReach probe/TwoStep probe/Relay pettingzoo/mpe/simple_spread-v4
    openspiel/kuhn_poker"""


@pytest.mark.parametrize(
    ("env", "steps"),
    [(env, 125) for env in HEALTHY]
    + [pytest.param(env, 1250, marks=pytest.mark.heavy) for env in MORE_HEALTHY.split()],
)
def test_a_healthy_env_raises_no_alarm(doctor, env, steps):
    problems, said = doctor("--env", env, steps=steps)
    assert problems == [], said


SMALL = {"env": "CartPole-v1", "steps": 512, "hidden": [16], "log_every": 128}
ON_POLICY = SMALL | {"num_envs": 4, "rollout_steps": 32}
REPLAY = SMALL | {"warmup_steps": 64, "batch_size": 32}


@pytest.fixture
def run(tmp_path):
    return lambda name, settings: rl_trainers.train(name, out=tmp_path / "run", quiet=True, **settings).path


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.heavy)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", ON_POLICY | {"memory": "lstm"}),
        slow("dqn", REPLAY),
        slow("ppo", ON_POLICY | {"env": "Pendulum-v1", "precision": "bfloat16"}),
        slow("ppo", ON_POLICY | {"env": "probe/Cue", "env_options": {"action": "hybrid", "masked": True}}),
        slow("ppo", {"env": "CartPole-v1", "steps": 30_000}),
        slow("reinforce", ON_POLICY),
        slow("a2c", ON_POLICY | {"normalize_rewards": False}),
        slow("impala", SMALL),
        slow("sac", REPLAY | {"env": "Pendulum-v1"}),
        slow("mappo", ON_POLICY | {"env": "probe/TeamCue", "env_options": {"absent": True}}),
        slow("ippo", ON_POLICY | {"env": "native/TicTacToe"}),
        slow("qmix", REPLAY | {"env": "probe/TwoStep"}),
        slow("dreamer", {"env": "native/Catch", "steps": 480}),
        slow("alphazero", {"env": "native/TicTacToe", "steps": 64, "num_envs": 4, "simulations": 4}),
    ],
)
def test_a_healthy_run_raises_no_alarm_and_keeps_its_files(doctor, run, algorithm, settings):
    folder = run(algorithm, settings)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    problems, said = doctor(folder, steps=250)
    assert problems == [], said
    assert said["values"].startswith("ok")
    assert not said["stale data"].startswith("skipped") or "not on-policy" in said["stale data"]
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def test_certainty_about_the_right_answer_is_only_noted(doctor, run):
    problems, said = doctor(run("ppo", ON_POLICY | {"env": "probe/Cue", "lr": 0.02, "steps": 1536}))
    assert problems == []
    assert said["entropy"].startswith("note")
    assert "Its return is 1," in said["entropy"]


@pytest.mark.parametrize(
    ("algorithm", "settings", "check", "words"),
    [
        ("a2c", ON_POLICY | {"lr": 1.0}, "entropy", "collapsed"),
        slow(
            "ppo", ON_POLICY | {"env": "native/Pendulum-v1", "log_std": -6, "lr": 1e-6}, "entropy", "log_std"
        ),
        ("dqn", REPLAY | {"lr": 1.0, "tau": 1, "n_step": 1, "double": False}, "values", "exploding"),
        ("ppo", ON_POLICY | {"lr": 30.0}, "values", "exploding"),
        slow(
            "a2c",
            ON_POLICY | {"workers": 2, "sync": False, "lr": 0.1, "env": "Pendulum-v1"},
            "stale data",
            "old weights",
        ),
    ],
)
def test_settings_that_ruin_a_run_are_named(doctor, run, algorithm, settings, check, words):
    problems, said = doctor(run(algorithm, settings))
    assert check in problems, said
    assert words in said[check]


class Dropping(PPO):
    def make_mlp(self, *sizes, **options):
        return torch.nn.Sequential(super().make_mlp(*sizes, **options), torch.nn.Dropout(0.2))


class Forgetful(PPO):
    def __init__(self, config):
        super().__init__(config)
        self.behaviour = copy.deepcopy(self.actor_policy)


def test_dropout_shows_as_a_first_ratio_that_is_not_1(doctor, run):
    problems, said = doctor(run(f"{__name__}:Dropping", ON_POLICY))
    assert problems == ["first ratio"]
    assert "dropout" in said["first ratio"]


def test_an_actor_that_is_never_updated_shows_as_stale_data(doctor, run):
    assert "never change" in doctor(run(f"{__name__}:Forgetful", ON_POLICY))[1]["stale data"]


def test_a_runs_env_is_checked_too_in_plain_words(run, capsys):
    folder = run("ppo", ON_POLICY | {"env": WALK, "env_options": {"fault": "limit", "scale": 1000}})
    assert main(["doctor", str(folder), "--steps", "125"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "PROBLEM time limits All 16 episodes" in printed
    assert "this run's normalize_rewards makes up for it" in printed
    assert printed.endswith("Problems: time limits.")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name either a run folder or an env"),
        (["CartPole-v1"], "rl doctor --env CartPole-v1"),
        (["--env", "CartPol-v1"], "'CartPole-v1'"),
        (["--env", "CartPole-v1", "--env-options", "3"], "should be a mapping"),
        (["--env", "CartPole-v1", "--steps", "1e9"], "between 1 and 100,000"),
    ],
)
def test_bad_arguments_are_named(capsys, words, message):
    assert main(["doctor", *words]) == 1
    assert message in capsys.readouterr().err
