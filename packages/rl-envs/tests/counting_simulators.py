"""One counting env behind every protocol. Its observation is (env, episode, step) and its reward the action.

The stand-ins for Isaac Lab, Isaac Gym, SMAC and Unity behave as those projects' sources do, reused buffers
and all.
"""

from types import SimpleNamespace

import dm_env
import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces

from rl_envs import Env, EnvSpecs, TensorEnv
from rl_specs import Categorical, Composite, Unbounded

LENGTHS = (4, 6, 3)
TERMINATES = (True, False, True)  # Env 1 runs out of time instead.
OBSERVATIONS = spaces.Box(-np.inf, np.inf, (3,), np.float32)
SPECS = EnvSpecs(Composite(observation=Unbounded((3,))), Categorical(3))


class Counter:
    """Returns the same array every time. A reset that follows no step starts no further episode."""

    def __init__(self, index):
        self.index, self.value = index, np.array([index, 0, 0], np.float32)

    def reset(self):
        self.value[1:] = self.value[1] + (self.value[2] > 0), 0
        return self.value

    def step(self):
        self.value[2] += 1
        assert self.value[2] <= LENGTHS[self.index], "stepped after the end"
        over = bool(self.value[2] == LENGTHS[self.index])
        return self.value, over and TERMINATES[self.index], over and not TERMINATES[self.index]


class CountingGym(gymnasium.Env):
    """Here every unseeded reset counts, so an adapter that wastes one is found out."""

    observation_space, action_space = OBSERVATIONS, spaces.Discrete(3)

    def __init__(self, index=0):
        self.counter, self.resets = Counter(index), -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets = self.resets + 1 if seed is None else 0
        self.counter.value[1:] = self.resets, 0
        return self.counter.value.copy(), {"clock": 0}

    def step(self, action):
        observation, terminated, truncated = self.counter.step()
        return observation.copy(), float(action), terminated, truncated, {"clock": int(observation[2])}

    def plus(self, number):
        return self.counter.index + number


class CountingOldGym:
    """The interface before gym 0.26."""

    observation_space = SimpleNamespace(low=-np.inf, high=np.inf, shape=(3,), dtype=np.float32)
    action_space = SimpleNamespace(n=3)

    def __init__(self, index):
        self.counter, self.unwrapped, self.seeds = Counter(index), self, []

    def seed(self, seed):
        self.seeds.append(seed)

    def reset(self):
        return self.counter.reset()

    def step(self, action):
        observation, terminated, truncated = self.counter.step()
        return observation, float(action), terminated or truncated, {"TimeLimit.truncated": truncated}

    def close(self):
        pass


class CountingHabitat(CountingOldGym):
    """Only the inner env knows that time ran out."""

    def __init__(self, index):
        super().__init__(index)
        self.habitat_env = SimpleNamespace(
            _past_limit=lambda: self.counter.value[2] >= 6,
            _config=SimpleNamespace(environment=SimpleNamespace(iterator_options={"SHUFFLE": True})),
            _dataset=SimpleNamespace(get_episode_iterator=dict),
        )

    def step(self, action):
        return *super().step(action)[:3], {}


class CountingDm(dm_env.Environment):
    def __init__(self, index):
        self.counter = Counter(index)

    def observation_spec(self):
        return {"count": dm_env.specs.Array((3,), np.float64)}

    def action_spec(self):
        return dm_env.specs.DiscreteArray(3)

    def reset(self):
        return dm_env.restart({"count": self.counter.reset()})

    def step(self, action):
        count, terminated, truncated = self.counter.step()
        kind = dm_env.termination if terminated else dm_env.truncation if truncated else dm_env.transition
        return kind(float(action), {"count": count})


class CountingMeltingPot(CountingDm):
    """Lists with an item per player."""

    def observation_spec(self):
        return [super().observation_spec()] * 2

    def action_spec(self):
        return (super().action_spec(),) * 2

    def reward_spec(self):
        return [dm_env.specs.Array((), np.float64)] * 2

    def reset(self):
        step = super().reset()
        return step._replace(observation=[step.observation] * 2, reward=[0.0, 0.0], discount=0.0)

    def step(self, action):
        step = super().step(action[0])
        return step._replace(
            observation=[step.observation] * 2, reward=[np.array(step.reward), np.array(0.0)]
        )


class _Zoo:
    possible_agents = ("agent_0", "agent_1")

    def __init__(self, index):
        self.counter = Counter(index)

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return spaces.Discrete(3)


class CountingParallel(_Zoo, pettingzoo.ParallelEnv):
    """Agent 1 dies at the first step, which must not end the episode."""

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, self.counter.reset()), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == self.agents
        observation, terminated, truncated = self.counter.step()
        self.agents = [] if terminated or truncated else ["agent_0"]
        values = {"agent_0": (observation, float(actions["agent_0"]), terminated, truncated, {})}
        values["agent_1"] = (observation, 0.0, True, False, {})
        return tuple({agent: values[agent][part] for agent in actions} for part in range(5))


class CountingTurns(_Zoo, pettingzoo.AECEnv):
    def reset(self, seed=None, options=None):
        self.counter.reset()
        self.agents, self.agent_selection = list(self.possible_agents), "agent_0"
        self.infos = {agent: {} for agent in self.agents}
        self.terminations = self.truncations = dict.fromkeys(self.agents, False)

    def observe(self, agent):
        return self.counter.value

    def step(self, action):
        value, *ends = self.counter.step()
        self.rewards = {agent: action if agent == self.agent_selection else -action for agent in self.agents}
        self.terminations, self.truncations = (dict.fromkeys(self.agents, end) for end in ends)
        self.agent_selection = self.agents[int(value[2]) % 2]


class CountingSmac:
    """Unit 1 dies at the first step. One flag ends the episode, whatever the reason."""

    def __init__(self, index):
        self.counter = Counter(index)

    def get_env_info(self):
        return {"state_shape": 3, "obs_shape": 3, "n_actions": 3, "n_agents": 2, "episode_limit": 6}

    def reset(self):
        self.counter.reset()
        return self.get_obs(), self.get_state()

    def step(self, actions):
        _, terminated, truncated = self.counter.step()
        return float(actions[0]), terminated or truncated, {"battle_won": terminated}

    def get_obs(self):
        return [self.counter.value] * 2

    def get_state(self):
        return self.counter.value

    def get_avail_actions(self):
        return [[0, 1, 1], [0, 1, 1] if self.counter.value[2] == 0 else [1, 0, 0]]


class _Buffers:
    num_envs = 3

    def __init__(self, device="cpu"):
        self.device = self.rl_device = device
        self.count = torch.tensor([[index, 0.0, 0.0] for index in range(3)], device=device)
        self.reward = torch.zeros(3, device=device)
        self.lengths, self.terminates = (torch.tensor(x, device=device) for x in (LENGTHS, TERMINATES))

    def reset_idx(self, ids):
        self.count[ids, 1] += self.count[ids, 2] > 0
        self.count[ids, 2] = 0

    def simulate(self, action):
        self.count[:, 2] += 1
        self.reward[:] = action[:, 0]
        return self.count[:, 2] >= self.lengths


class CountingIsaacLab(_Buffers, gymnasium.Env):
    single_action_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, device="cpu", compute_final_obs=True, is_finite_horizon=False):
        super().__init__(device)
        self.cfg = SimpleNamespace(compute_final_obs=compute_final_obs, is_finite_horizon=is_finite_horizon)
        self.extras, self.episode_length_buf = {}, torch.zeros(3, device=device)

    def reset(self, seed=None, env_ids=None, options=None):
        self.reset_idx(slice(None) if env_ids is None else env_ids)
        self.episode_length_buf += 7  # as the tasks do that spread their resets
        return {"policy": self.count}, self.extras

    def step(self, action):
        over = self.simulate(action)
        if over.any() and self.cfg.compute_final_obs:
            self.extras["final_obs"] = {"policy": self.count.clone()}
        self.reset_idx(over)
        return (
            {"policy": self.count},
            self.reward,
            over & self.terminates,
            over & ~self.terminates,
            self.extras,
        )


class CountingIsaacGym(_Buffers):
    action_space = SimpleNamespace(low=-2.0, high=2.0, shape=(1,), dtype=np.float32)

    def __init__(self, device="cpu"):
        super().__init__(device)
        self.reset_buf, self.obs_buf = torch.ones(3, dtype=torch.long, device=device), self.count * 0

    def compute_observations(self):
        self.obs_buf[:] = self.count

    def reset(self):
        return {"obs": self.obs_buf}

    def reset_done(self):
        ids = self.reset_buf.nonzero().flatten()
        self.reset_idx(ids)
        self.reset_buf[ids] = 0
        return self.reset(), ids

    def step(self, action):
        self.simulate(action)
        self.reset_done()
        self.compute_observations()
        self.reset_buf[:] = self.count[:, 2] >= self.lengths
        return (
            self.reset(),
            self.reward,
            self.reset_buf,
            {"time_outs": (self.reset_buf != 0) & ~self.terminates},
        )


def _unity_steps(kind, agents, own):
    """One of the client's own classes. Half of each reward is the team's."""
    seen = np.float32([agent.obs[0] for agent in agents.values()]).reshape(-1, 3)
    half, ids = np.float32([agent.reward / 2 for agent in agents.values()]), np.int32(list(agents))
    return kind(obs=[seen], reward=half, agent_id=ids, group_id=ids * 0 + 1, group_reward=half, **own)


class CountingUnity:
    """Endings come in a step of their own, agents are listed in changing order, and agent 2 is respawned."""

    def __init__(self):
        self.client = client = pytest.importorskip("mlagents_envs.base_env")
        self.counters, self.ids = [Counter(index) for index in range(3)], [10, 11, 12]
        vector = client.ObservationSpec(
            (3,), (client.DimensionProperty.NONE,), client.ObservationType.DEFAULT, ""
        )
        spec = client.BehaviorSpec([vector], client.ActionSpec.create_discrete((3,)))
        self.behavior_specs = client.BehaviorMapping({"Count?team=0": spec})

    def _decide(self, order, rewards):
        self.order, self.actions, self.endings = order, None, {}
        seen = {i: SimpleNamespace(obs=[self.counters[i].value], reward=rewards[i]) for i in order}
        self.decisions = {self.ids[i]: step for i, step in seen.items()}

    def reset(self):
        for counter in self.counters:
            counter.reset()
        self._decide([0, 1, 2], [0.0] * 3)

    def get_steps(self, behavior):
        barred = [np.tile([True, False, False], (len(self.decisions), 1))]
        cut = np.array([each.interrupted for each in self.endings.values()], bool)
        return (
            _unity_steps(self.client.DecisionSteps, self.decisions, {"action_mask": barred}),
            _unity_steps(self.client.TerminalSteps, self.endings, {"interrupted": cut}),
        )

    def set_actions(self, behavior, actions):
        self.actions = dict(zip(self.order, actions.discrete[:, 0].tolist(), strict=True))

    def step(self):
        if self.actions is None:
            self._decide([*self.order[1:], self.order[0]], self.rewards)
            return
        self.rewards, self.actions, self.decisions = self.actions, None, {}
        for i, counter in enumerate(self.counters):
            value, terminated, truncated = counter.step()
            if terminated or truncated:
                ending = SimpleNamespace(obs=[value.copy()], reward=self.rewards[i], interrupted=truncated)
                self.endings[self.ids[i]], self.rewards[i] = ending, 0.0
                self.ids[i] += 3 * (i == 2)
                counter.reset()


class CountingEnv(Env):
    """Written as the manual says, with attribute names that a base class might be tempted to use."""

    def __init__(self, num_envs=3, device="cpu"):
        super().__init__(SPECS, num_envs=num_envs, device=device)
        self._state = torch.tensor([[index, 0.0, 0.0] for index in range(num_envs)], device=device)

    def _reset(self, rows):
        self._state[rows, 1] += self._state[rows, 2] > 0
        self._state[rows, 2] = 0
        return {"observation": self._state[rows]}

    def _step(self, action, rows):
        self._state[rows, 2] += 1
        return _counted(self._state[rows], action)


class CountingTensorEnv(TensorEnv):
    def __init__(self, device="cpu"):
        super().__init__(SPECS, num_envs=3, device=device)
        self.episodes = torch.full((3,), -1.0, device=device)

    def _reset(self, rows):
        self.rows = rows
        return super()._reset(rows)

    def initial(self, count):
        self.episodes[self.rows] += 1
        return {"observation": torch.stack([self.rows, self.episodes[self.rows], self.rows * 0], -1)}

    def transition(self, state, action):
        return _counted(state["observation"] + torch.tensor([0, 0, 1], device=self.device), action)


def _counted(observation, action):
    index, device = observation[:, 0].long(), observation.device
    over = observation[:, 2] == torch.tensor(LENGTHS, device=device)[index]
    terminates = torch.tensor(TERMINATES, device=device)[index]
    ends = {"terminated": over & terminates, "truncated": over & ~terminates}
    return {"observation": observation, "reward": action.float(), **ends}
