"""The smallest env of tensors, a transform with memory and statistics, and a comparison of rollouts."""

from dataclasses import replace

import torch

from rl_envs import EnvSpecs, TensorEnv, Transform
from rl_specs import Bounded, Composite, Unbounded


class Walk(TensorEnv):
    """Moves by the action, with hidden noise in the start."""

    def __init__(self, num_envs=4, device="cpu", max_steps=5):
        specs = EnvSpecs(Composite(observation=Unbounded((1,))), Bounded(-1.0, 1.0, (1,)))
        super().__init__(specs, num_envs=num_envs, device=device, max_steps=max_steps)

    def initial(self, count):
        start = torch.rand(count, 1, generator=self.generator, device=self.device)
        return {"observation": start, "start": start}

    def transition(self, state, action):
        place = state["observation"] + action
        return {**state, "observation": place, "reward": place[:, 0], "terminated": place[:, 0] < -1}


class Total(Transform):
    """Shows the episode's sum of rewards, and counts all steps in a shared buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros((), dtype=torch.float64))

    def transform_specs(self, specs):
        return replace(specs, state=specs.state | {"total": Unbounded()})

    def statistics(self):
        return {"steps": self.steps}

    def reset(self, inner, rows):
        inner.remember("total", rows, torch.zeros(len(rows)))
        return {**inner.reset(rows), "total": inner.recall("total", rows)}

    def step(self, inner, inputs, rows):
        data = inner.step(inputs, rows)
        inner.remember("total", rows, inner.recall("total", rows) + data["reward"])
        self.steps += len(rows) * inner.env.training
        return {**data, "total": inner.recall("total", rows)}


def same(left, right):
    return set(left.keys(True, True)) == set(right.keys(True, True)) and (left == right).all()
