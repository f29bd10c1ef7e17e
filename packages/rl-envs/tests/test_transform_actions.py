"""Transforms of actions, masks and turns."""

import pytest
import torch
from tensordict import TensorDict
from transform_cases import Counting, always

from rl_envs import make
from rl_envs import transforms as T
from rl_specs import Categorical, Composite, MultiCategorical


@pytest.mark.parametrize(
    ("transform", "action", "taken", "back"),
    [
        (T.RescaleAction(), [0.0, 0.5], [1, 2], [0, 0.5]),
        (T.RescaleAction(0, 1), [7.0, -7.0], [2, -4], [1, 0]),
        (T.DiscretizeAction(5), [4, 1], [2, -2], [4, 1]),
        (T.DiscretizeAction(5, joint=True), 21, [2, -2], 21),
    ],
)
def test_actions_are_mapped_to_the_simulator_and_back(transform, action, taken, back):
    assert Counting(transform).rollout(1, always(action))["next", "taken"][0, 0].tolist() == taken
    assert transform(TensorDict(action=torch.tensor([taken]).float(), batch_size=[1]))["action"].tolist() == [
        back
    ]


def test_only_the_continuous_part_of_a_dict_action_is_changed():
    env = make("probe/Cue", 4, action="hybrid", transforms=[T.DiscretizeAction(6)])
    assert env.action_spec == Composite(choice=Categorical(4), amount=MultiCategorical([6, 6]))
    rollout = env.rollout(3, lambda state: env.transforms[0](env.expert(state)))
    assert (rollout["next", "reward"] > 0.999).all()


def test_masks_narrow_the_envs_own():
    env = make(
        "native/TicTacToe",
        16,
        transforms=[T.MaskActions(lambda state: torch.arange(9).expand(len(state), 9) != 4)],
    )
    rollout = env.rollout(6)
    assert set(rollout["action"].flatten().tolist()) == {0, 1, 2, 3, 5, 6, 7, 8}
    assert rollout["action_mask"][0].sum(-1).tolist()[:4] == [8, 7, 6, 5]


def first_free(state):
    return state.set("action", state["action_mask"].int().argmax(-1))


@pytest.mark.parametrize(
    ("seat", "actions", "rewards"), [(0, [0, 2, 4, 6], [0, 0, 0, 1]), (1, [1, 3, 5], [0, 0, -1])]
)
def test_a_scripted_opponent_takes_the_other_turns(seat, actions, rewards):
    env = make("native/TicTacToe", 2, transforms=[T.Opponent(first_free, player=seat)])
    rollout = env.rollout(2 * len(actions), first_free)
    assert rollout["action"].tolist() == [actions * 2] * 2
    assert rollout["next", "reward"].tolist() == [rewards * 2] * 2
    assert list(env.state_spec) == ["observation", "action_mask"]


def test_random_seats_against_a_random_opponent_are_fair():
    def mean_reward(seat):
        after = make("native/TicTacToe", 500, seed=0, transforms=[T.Opponent(player=seat)]).rollout(40)[
            "next"
        ]
        return float(after["reward"][after["done"]].mean())

    # Under random play the first player wins 58.5% of games and loses 28.8%.
    assert [mean_reward(seat) for seat in (0, 1, None)] == pytest.approx([0.297, -0.297, 0], abs=0.04)
