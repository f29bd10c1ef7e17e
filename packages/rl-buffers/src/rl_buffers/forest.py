"""Rollouts stored as trees, in which a shared prefix is stored once."""

import heapq
import math
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from . import archive
from .archive import PathLike
from .checks import require_between
from .fields import DONE, REWARD, TERMINATED, TRUNCATED, Key, as_numbers, is_under, show
from .hashing import Hasher, RandomProjection
from .layout import Shape
from .leaves import Leaves, flatten, to_tensordict
from .rows import Rows

_NO_PARENT = -1


class Forest:
    """Nodes are integers. A root stands for a first observation, any other node for a step from its parent.

    Two steps from one node are merged if their `action` and next `observation` are the same, so chance
    outcomes branch. A node keeps the first step that reached it, and statistics over all of them.

    Args:
        gamma: the discount of `value`.
        hash: merges observations that are merely alike. Actions always match exactly.
    """

    def __init__(self, gamma: float = 1.0, hash: RandomProjection | None = None) -> None:
        require_between("gamma", gamma, 0, 1)
        self._gamma = gamma
        self._observations, self._actions, self._steps = Hasher(hash), Hasher(None), Rows()
        self._children: dict[int, dict[bytes, int]] = {}
        self._parents: list[int] = []
        self._rewards: list[float] = []
        self._visits: list[int] = []
        self._totals: list[float] = []

    def __len__(self) -> int:
        """The number of nodes, roots included."""
        return len(self._parents)

    def extend(self, rollout: TensorDict, start: int | None = None) -> Tensor:
        """Adds rollouts [time] or [env, time], and returns the node that each step leads to.

        Each begins at the node `start`, or else at the root of its first observation, as does every later
        episode in it. The nodes above `start` count the visit too.
        """
        leaves, shape = flatten(rollout)
        if shape is None or len(shape) not in (1, 2):
            raise ValueError("extend takes a TensorDict [time] or [env, time]. Nothing was written.")
        start = None if start is None else self._known(start)
        parts = [_under(leaves, key) for key in (("observation",), ("action",), ("next", "observation"))]
        if math.prod(shape) == 0:
            return torch.empty(shape, dtype=torch.int64)
        rewards, ends = _rewards_and_ends(leaves, shape)
        origins, actions = self._observations(parts[0], shape), self._actions(parts[1], shape)
        edges = [a + b for a, b in zip(actions, self._observations(parts[2], shape), strict=True)]

        values = self._steps.check(leaves, shape)
        nodes, fresh, first = np.empty(len(edges), np.int64), np.full(len(edges), -1), 0
        for last in np.flatnonzero(ends).tolist():
            resumes = start is not None and first % shape[-1] == 0
            node = start if start is not None and resumes else self._child(_NO_PARENT, origins[first], 0.0)
            for row in range(first, last + 1):
                known = len(self)
                nodes[row] = node = self._child(node, edges[row], rewards[row])
                fresh[row] = node if node == known else -1
            self._back_up(node, rewards[first : last + 1])
            first = last + 1
        self._steps.write(fresh, values)
        return torch.from_numpy(nodes.reshape(shape))

    def _child(self, parent: int, edge: bytes, reward: float) -> int:
        node = self._children.setdefault(parent, {}).setdefault(edge, len(self))
        if node == len(self):
            self._parents.append(parent)
            self._rewards.append(reward)
            self._visits.append(0)
            self._totals.append(0.0)
        return node

    def _back_up(self, node: int, rewards: list[float]) -> None:
        """Counts a visit from `node` up to its root. Steps before these `rewards` give their stored ones."""
        total = 0.0
        while node != _NO_PARENT:
            if self._parents[node] != _NO_PARENT:
                total = (rewards.pop() if rewards else self._rewards[node]) + self._gamma * total
            self._visits[node] += 1
            self._totals[node] += total
            node = self._parents[node]

    def _known(self, node: Any) -> int:
        if not 0 <= int(node) < len(self):
            raise IndexError(f"This forest has no node {int(node)}.")
        return int(node)

    def root(self, observation: Any) -> int | None:
        """The root of one first observation, if there is one."""
        key = self._observations(_under(flatten({"observation": observation})[0], ("observation",)), ())[0]
        return self._children.get(_NO_PARENT, {}).get(key)

    def roots(self) -> list[int]:
        """The nodes of the different first observations."""
        return list(self._children.get(_NO_PARENT, {}).values())

    def children(self, node: int) -> list[int]:
        """The nodes that one step from `node` has led to."""
        return list(self._children.get(self._known(node), {}).values())

    def parent(self, node: int) -> int | None:
        """The node before `node`, or None if that is a root."""
        parent = self._parents[self._known(node)]
        return None if parent == _NO_PARENT else parent

    def leaves(self, node: int) -> list[int]:
        """The nodes without children at or below `node`."""
        found, pending = [], [self._known(node)]
        while pending:
            children = self.children(node := pending.pop())
            pending += reversed(children)
            found += [] if children else [node]
        return found

    def visits(self, node: int) -> int:
        """How many of the written rollouts passed through `node`."""
        return self._visits[self._known(node)]

    def value(self, node: int) -> float:
        """The mean over its visits of the return from this step, or from this root, to the rollout's end."""
        return self._totals[self._known(node)] / self._visits[int(node)]

    def steps(self, nodes: list[int]) -> TensorDict:
        """The steps that lead to these nodes."""
        if roots := [node for node in nodes if self.parent(node) is None]:
            raise ValueError(f"Node {roots[0]} is a root, so no step leads to it.")
        return to_tensordict(self._steps.read(np.array(nodes, np.int64)), (len(nodes),), self._steps.device)

    def path(self, node: int) -> TensorDict:
        """The steps [time] from the root to `node`."""
        nodes = [self._known(node)]
        while (parent := self.parent(nodes[-1])) is not None:
            nodes.append(parent)
        return self.steps(nodes[-2::-1])

    def to_dot(self, root: int, most_nodes: int = 200) -> str:
        """The tree below `root` for Graphviz to draw: the `most_nodes` with the most visits.

        A node shows its number, visits and value, and an edge its action and reward.
        """
        lines, waiting = ["digraph {", "  node [shape=box]"], [(0, self._known(root))]
        for _ in range(most_nodes):
            if not waiting:
                break
            _, node = heapq.heappop(waiting)
            lines.append(
                f'  {node} [label="{node}\\n{self.visits(node)} visits\\nvalue {self.value(node):.3g}"]'
            )
            if node != root:
                parts = _under(flatten(self.steps([node]))[0], ("action",)).values()
                action = " ".join(f"{each:.3g}" for part in parts for each in as_numbers(part).ravel()[:8])
                lines.append(
                    f'  {self.parent(node)} -> {node} [label="{action}\\nreward {self._rewards[node]:.3g}"]'
                )
            for child in self.children(node):
                heapq.heappush(waiting, (-self.visits(child), child))
        return "\n".join([*lines, "}\n"])

    def save(self, path: PathLike) -> None:
        """Writes the whole forest to the file `path`, atomically."""
        projection = self._observations.projection and asdict(self._observations.projection)
        parts = [part.state() for part in (self._observations, self._actions, self._steps)]
        nodes = self._children, self._parents, self._rewards, self._visits, self._totals
        archive.write_value(path, "Forest", (self._gamma, projection, *parts, nodes))

    @classmethod
    def load(cls, path: PathLike) -> "Forest":
        """The forest that `save` wrote to `path`."""
        gamma, projection, observations, actions, steps, nodes = archive.read_value(path, "Forest")
        forest = cls(gamma)
        forest._observations = Hasher(projection and RandomProjection(**projection), observations)
        forest._actions, forest._steps = Hasher(None, actions), Rows(steps)
        forest._children, forest._parents, forest._rewards, forest._visits, forest._totals = nodes
        return forest


def _under(leaves: Leaves, prefix: Key) -> Leaves:
    """Keyed alike for an observation and a next observation."""
    found = {key[len(prefix) - 1 :]: value for key, value in leaves.items() if is_under(key, prefix)}
    if not found:
        raise ValueError(f"A forest needs {show(prefix)} in each step. Nothing was written.")
    return found


def _rewards_and_ends(leaves: Leaves, shape: Shape) -> tuple[list[float], np.ndarray]:
    """Flat over the steps. An end is the last step of an episode or of a rollout."""
    count = math.prod(shape)
    rewards = as_numbers(leaves[REWARD]).reshape(count, -1) if REWARD in leaves else np.zeros((count, 1))
    if rewards.shape[1] != 1:
        raise ValueError(
            f"A forest needs one reward for each step, not {rewards.shape[1]}. Nothing was written."
        )
    ends = np.arange(count) % shape[-1] == shape[-1] - 1
    for key in leaves.keys() & {DONE, TERMINATED, TRUNCATED}:
        ends |= as_numbers(leaves[key]).reshape(count, -1).all(1)
    if ("is_init",) in leaves:
        ends[:-1] |= as_numbers(leaves["is_init",]).reshape(count, -1)[1:].all(1)
    return rewards[:, 0].tolist(), ends
