"""The tensor-keyed map and the forest."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from rl_buffers import Forest, RandomProjection, TensorMap

KEYS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=6)


@given(st.lists(st.tuples(st.booleans(), KEYS), max_size=8))
def test_the_map_agrees_with_a_dict(calls):
    table, model, everything = TensorMap(), {}, torch.cartesian_prod(torch.arange(4), torch.arange(4))
    for number, (deletes, keys) in enumerate(calls):
        if deletes:
            del table[torch.tensor(keys)]
            model = {key: value for key, value in model.items() if key not in keys}
        else:
            table[torch.tensor(keys)] = values = 10 * number + torch.arange(len(keys))
            model.update(zip(keys, values.tolist(), strict=True))
    assert len(table) == len(model)
    assert table.get(everything, -1).tolist() == [model.get(tuple(key), -1) for key in everything.tolist()]


def test_the_map_grows_takes_tensordicts_and_survives_a_save(tmp_path):
    keys = TensorDict(
        {"board": torch.rand(20, 10, 3).bfloat16(), "turn": torch.arange(200).view(20, 10)}, [20, 10]
    )
    table = TensorMap()
    for part in keys.split(5):
        table[part] = TensorDict({"visits": part["turn"] + 1}, part.shape)
    table.save(tmp_path / "map")
    table = TensorMap.load(tmp_path / "map")
    assert torch.equal(table[keys]["visits"], keys["turn"] + 1)
    assert table[keys[3, 4]]["visits"] == table.get(keys[3, 4])["visits"] == 35


def test_the_map_names_missing_and_unlike_keys():
    table = TensorMap()
    table[torch.zeros(2)] = torch.tensor(1.0)
    assert -torch.zeros(2) in table
    with pytest.raises(KeyError, match=r"1 of the keys .* first at \[1\]"):
        table[torch.tensor([[0.0, 0.0], [0.0, 1.0]])]
    with pytest.raises(ValueError, match="dtype int64"):
        table[torch.zeros(2).long()]
    with pytest.raises(ValueError, match="shape"):
        table[torch.ones(2)] = torch.ones(3)
    assert len(table) == 1


def test_a_random_projection_joins_near_keys_only(tmp_path):
    keys, table = torch.randn(100, 16), TensorMap(hash=RandomProjection(bits=64))
    table[keys] = torch.arange(100)
    table.save(tmp_path / "map")
    table = TensorMap.load(tmp_path / "map")
    assert (table.get(keys + 1e-5 * torch.randn(100, 16), -1) == torch.arange(100)).sum() >= 95
    assert not table.contains(-keys).any()


def rollout(states, actions, rewards, done=None):
    states = torch.tensor(states)
    following = {"observation": states[1:], "reward": torch.tensor(rewards, dtype=torch.float32)}
    following["done"] = torch.tensor(done or [False] * len(actions))
    return TensorDict({"observation": states[:-1], "action": actions, "next": following}, [len(actions)])


def test_a_shared_prefix_is_stored_once_and_gathers_the_returns(tmp_path):
    forest = Forest(gamma=0.5)
    left = forest.extend(rollout([0, 1, 2], [0, 0], [1, 4])).tolist()
    forest.save(tmp_path / "forest")
    forest = Forest.load(tmp_path / "forest")
    right = forest.extend(rollout([0, 1, 3], [0, 1], [1, 8])).tolist()
    root = forest.root(torch.tensor(0))
    assert (len(forest), forest.roots(), forest.root(torch.tensor(1))) == (4, [root], None)
    assert forest.children(root) == [left[0]] == [right[0]]
    assert forest.leaves(root) == [left[1], right[1]]
    assert (forest.visits(root), forest.value(root), forest.value(right[1])) == (2, 4, 8)
    assert forest.path(right[1])["next", "observation"].tolist() == [1, 3]
    assert len(forest.path(root)) == 0


def test_chance_outcomes_branch_and_each_episode_starts_at_a_root():
    forest = Forest()
    both = torch.stack(
        [rollout([0, 1, 2], [0, 0], [0, 0], [True, False]), rollout([0, 5, 6], [0, 0], [0, 0])]
    )
    nodes = forest.extend(both)
    assert forest.children(forest.root(torch.tensor(0))) == nodes[:, 0].tolist()
    assert forest.parent(nodes[0, 1]) == forest.root(torch.tensor(1))


def test_a_rollout_from_a_node_counts_for_the_nodes_above_it():
    forest = Forest()
    (node,) = forest.extend(rollout([0, 1], [0], [1]))
    forest.extend(rollout([1, 2], [0], [10]), start=node)
    root = forest.parent(node)
    assert (forest.roots(), forest.visits(root), forest.value(root)) == ([root], 2, 6)


def test_a_bad_rollout_changes_no_tree():
    forest = Forest()
    forest.extend(rollout([0, 1], [0], [1]))
    with pytest.raises(ValueError, match="needs 'action'"):
        forest.extend(rollout([5, 6], [0], [1]).exclude("action"))
    with pytest.raises(ValueError, match="dtype"):
        forest.extend(rollout([5.0, 6.0], [0], [1]))
    with pytest.raises(IndexError, match="no node 9"):
        forest.extend(rollout([5, 6], [0], [1]), start=9)
    assert len(forest) == 2


def test_a_picture_of_a_tree_keeps_its_most_visited_nodes():
    forest = Forest()
    for action in (4, 7, 7):
        outcome = {"observation": torch.tensor([action]), "reward": torch.tensor([action / 2])}
        steps = {"observation": torch.tensor([0]), "action": torch.tensor([action]), "next": outcome}
        forest.extend(TensorDict(steps, 1))
    assert forest.to_dot(0, most_nodes=2).splitlines()[2:-1] == [
        r'  0 [label="0\n3 visits\nvalue 3"]',
        r'  2 [label="2\n2 visits\nvalue 3.5"]',
        r'  0 -> 2 [label="7\nreward 3.5"]',
    ]
