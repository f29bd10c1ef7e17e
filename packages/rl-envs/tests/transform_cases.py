"""An env whose observation is (env, episode, step), with episodes of unlike length, and transforms for it."""

import torch

from rl_envs import Env, EnvSpecs
from rl_envs import transforms as T
from rl_specs import Bounded, Categorical, Composite, Unbounded


class Counting(Env):
    """The reward is the step's number. A life is lost every second step. `taken` is the last action."""

    restorable = True

    def __init__(self, *transforms, lengths=(4, 6), action=None):
        action = Bounded([0.0, -4.0], [2.0, 4.0]) if action is None else action
        state = Composite(observation=Bounded(0.0, 1000.0, (3,)), info={"lives": Unbounded()})
        super().__init__(EnvSpecs(state, action, outcome=Composite(taken=action)), num_envs=len(lengths))
        self.lengths = torch.tensor(lengths)
        self.counts = torch.tensor([[row, -1.0, 0.0] for row in range(len(lengths))])
        self.append(*transforms).seed(0)

    def _reset(self, rows):
        self.counts[rows] = self.counts[rows] * torch.tensor([1, 1, 0]) + torch.tensor([0, 1, 0])
        return self.shown(rows)

    def _step(self, action, rows):
        self.counts[rows, 2] += 1
        ended = self.counts[rows, 2] >= self.lengths[rows]
        flags = {"terminated": ended, "truncated": torch.zeros_like(ended)}
        return {**self.shown(rows), **flags, "reward": self.counts[rows, 2], "taken": action}

    def shown(self, rows):
        return {"observation": self.counts[rows], "info": {"lives": 9 - self.counts[rows, 2] // 2}}

    def _save(self):
        return self.counts.clone()

    def _load(self, saved):
        self.counts = saved.clone()


def always(action, **extras):
    def policy(state):
        for key, value in {"action": action, **extras}.items():
            value = torch.as_tensor(value)
            state[key] = value.expand(len(state), *value.shape)
        return state

    return policy


def steps(observation):
    return observation[..., 2].tolist()


def first_two(observation):
    return observation[:, :2]


REPLAYABLE = {
    "map": lambda: T.Map(first_two, out="pair"),
    "cast": lambda: T.Cast(torch.int32),
    "flatten": lambda: T.Flatten(key="info"),
    "permute": lambda: T.Permute([0]),
    "scale": lambda: T.Scale([1, -2, 3], 5),
    "clip": lambda: T.Clip(1, 2),
    "clip-reward": lambda: T.Clip(high=2, key="reward"),
    "sign": T.Sign,
    "weighted": lambda: T.WeightedSum([1, 2, 3], key="observation", out="reward"),
    "rename": lambda: T.Rename(("info", "lives"), "lives"),
    "select": lambda: T.Select("lives", key="info"),
    "exclude": lambda: T.Exclude("info", "taken"),
    "combine": lambda: T.Combine(torch.mul, ["reward", "info"], "product"),
    "concatenate": lambda: T.Concatenate(["observation", "info"]),
    "stack": lambda: T.Stack(["observation", "observation"], dim=-1),
    "hash": T.Hash,
    "defaults": lambda: T.Defaults({"taken": 0, "task": 3, "observation": 0}),
    "finite": T.CheckFinite,
    "device": lambda: T.ToDevice("cpu"),
    "goal": lambda: T.GoalDistance(torch.ones(3), progress=True),
}


OTHERS = {
    "frames": lambda: T.FrameStack(3),
    "joined-frames": lambda: T.FrameStack(2, dim=0),
    "pool": T.MaxPool,
    "normalize": T.Normalize,
    "normalize-reward": T.NormalizeReward,
    "target": lambda: T.TargetReturn(10),
    "rescale": T.RescaleAction,
    "discretize": lambda: T.DiscretizeAction(3),
    "map-action": lambda: T.MapAction(
        lambda action: torch.stack([action, action], 1).float(), Categorical(2)
    ),
    "limit": lambda: T.StepLimit(6),
    "statistics": T.EpisodeStatistics,
    "skill": lambda: T.Defaults({"skill": Categorical(1000)}),
}


RETIMING = {
    "repeat": lambda: T.Repeat(3),
    "chunk": lambda: T.Chunk(3),
    "skip": lambda: T.Skip(lambda state: state["action"][:, 0] > 1),
    "noops": lambda: T.NoopStart(4),
    "lives": T.EndOfLife,
}


ALL = REPLAYABLE | OTHERS | RETIMING
