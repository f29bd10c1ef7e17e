import pytest
import torch
from buffer_data import holding, seen, steps

from rl_buffers import (
    EmptyError,
    Episodes,
    FrameStack,
    Groups,
    Hindsight,
    NStep,
    ReplayBuffer,
    ReturnToGo,
    Slices,
)


def test_slices_wrap_round_the_ring():
    buffer = holding(steps(range(1998), truncated=[998, 1997]), 1000, unit=Slices(4))
    assert buffer.available == 996
    found = seen(buffer.sample(20_000))
    assert (999, 1000, 1001, 1002) in found
    assert found == {tuple(range(start, start + 4)) for start in range(999, 1995)}


def test_slices_never_join_the_newest_row_to_the_oldest():
    buffer = holding(steps(range(11)), 8, unit=Slices(3))
    assert seen(buffer.sample(300)) == {(start, start + 1, start + 2) for start in range(3, 9)}


@pytest.mark.parametrize("labelled", [False, True])
def test_streams_join_up_across_calls_and_never_mix(labelled):
    buffer = ReplayBuffer(20, unit=Slices(3), seed=0)
    for time in range(3):
        data = steps([[time], [100 + time]])
        if labelled:
            data["env_id"] = torch.tensor([[-5], [2**40]])
            data = data[[1, 0]] if time == 1 else data
        buffer.extend(data)
    assert seen(buffer.sample(50)) == {(0, 1, 2), (100, 101, 102)}


def test_two_rows_of_one_stream_follow_one_another():
    data = steps([[0, 1], [2, 3]], env_id=torch.full((2, 2), 7))
    assert seen(holding(data, unit=Slices(4)).sample(5)) == {(0, 1, 2, 3)}


def test_thousands_of_streams_come_and_go():
    buffer = ReplayBuffer(1000, unit=Slices(2), seed=0)
    for start in range(0, 5000, 500):
        names = torch.arange(start, start + 500)
        buffer.add(steps(2 * names, env_id=names))
        buffer.add(steps(2 * names.flip(0) + 1, env_id=names.flip(0)))
    assert seen(buffer.sample(10_000)) == {(2 * name, 2 * name + 1) for name in range(4500, 5000)}


def test_padding_and_burn_in_are_masked():
    batch = holding(steps(range(2), terminated=[1]), unit=Slices(2, pad=True, burn_in=1)).sample(30)
    found = set(
        zip(map(tuple, batch["observation"].tolist()), map(tuple, batch["mask"].tolist()), strict=True)
    )
    assert found == {((0, 0, 1), (False, True, True)), ((0, 1, 1), (False, True, False))}


def test_a_stored_mask_is_false_on_padding_too():
    data = steps([0], terminated=[0], mask=torch.tensor([[True, False]]))
    batch = holding(data, unit=Slices(2, pad=True)).sample(1)
    assert batch["mask"].tolist() == [[[True, False], [False, False]]]


@pytest.mark.parametrize(
    ("ends", "target"), [({"truncated": [1]}, 18.1), ({"terminated": [1]}, 1.9), ({}, 17.29)]
)
@pytest.mark.parametrize("column", [False, True])
def test_n_step_targets_stop_at_the_end_of_an_episode(ends, target, column):
    data = steps(range(3), reward=[1, 1, 100 if ends else 1], **ends)
    if column:  # As TorchRL shapes its scalars.
        data["next"] = data["next"].apply(lambda value: value[:, None])
    batch = holding(data, unit=NStep(3, gamma=0.9)).sample(50)
    first = batch[batch["index"] == 0][0]
    assert first["discount"].shape == first["next", "reward"].shape
    assert (first["next", "reward"] + first["discount"] * 20).item() == pytest.approx(target)
    assert first["next", "observation"] == (2 if ends else 3)


def test_an_episode_whose_start_is_missing_is_not_drawn():
    data = steps(range(4), terminated=[1, 3], is_init=torch.tensor([False, False, True, False]))
    assert seen(holding(data, unit=Episodes()).sample(20)) == {(2, 3)}


def test_an_unfinished_episode_explains_itself():
    with pytest.raises(EmptyError, match=r"holds 3 steps, of which 0 can be drawn as Episodes"):
        holding(steps(range(3)), unit=Episodes()).sample(1)


def test_an_episode_of_agents_ends_when_all_are_done():
    data = steps(range(3)).exclude(("next", "done"))
    data["next", "terminated"] = torch.tensor([[True, False], [True, False], [False, False]])
    data["next", "truncated"] = torch.tensor([[False, False], [False, True], [False, False]])
    assert seen(holding(data, unit=Episodes()).sample(20)) == {(0, 1)}


def test_a_full_buffer_gives_up_groups_one_at_a_time():
    data = steps([[0, 1], [10, 11], [20, 21]], group=torch.tensor([[0, 0], [1, 1], [2, 2]]))
    assert seen(holding(data, 4, unit=Groups(2)).sample(30)) == {(10, 11), (20, 21)}


def test_frame_stacks_repeat_the_first_frame_of_their_own_episode():
    batch = holding(steps([1, 2, 3, 10, 11], truncated=[3]), frame_stack=FrameStack(3)).sample(100)
    assert seen(batch) == {(1, 1, 1), (1, 1, 2), (1, 2, 3), (10, 10, 10), (10, 10, 11)}
    assert seen(batch, ("next", "observation")) == {
        (1, 1, 2),
        (1, 2, 3),
        (2, 3, 4),
        (10, 10, 11),
        (10, 11, 12),
    }


def test_densifying_gives_each_step_the_reward_still_to_come():
    data = steps(range(4), terminated=[2], reward=[0, 0, 8, 5])
    batch = holding(data, returns=ReturnToGo(0.5, key=("next", "reward"))).sample(50)
    assert dict(zip(batch["index"].tolist(), batch["next", "reward"].tolist(), strict=True)) == {
        0: 2,
        1: 4,
        2: 8,
    }


def walk(length, goal=-1.0, **ends):
    data = steps(range(length), reward=0, **ends)
    for part in (data, data["next"]):
        position = part.pop("observation")[:, None]
        part["observation"] = {"achieved_goal": position, "desired_goal": torch.full_like(position, goal)}
    return data


def reached(achieved, desired):
    return (achieved == desired).all(-1)


def test_future_goals_are_uniform_over_the_rest_of_a_long_episode():
    buffer = holding(walk(300, truncated=[199]), 250, hindsight=Hindsight(reached, probability=0.5))
    batch = buffer.sample(40_000)
    goal, now = batch["observation", "desired_goal"][:, 0], batch["index"]
    new, end = goal >= 0, torch.where(now < 200, 200, 300)
    assert new.float().mean() == pytest.approx(0.5, abs=0.02)
    assert ((now < goal) & (goal <= end))[new].all()
    assert ((goal - now - 0.5) / (end - now))[new].mean() == pytest.approx(0.5, abs=0.01)
    assert torch.equal(batch["next", "reward"], (goal == now + 1).float())
    assert torch.equal(batch["next", "observation", "desired_goal"][:, 0], goal)
    assert seen(buffer.get(), ("observation", "desired_goal")) == {(-1,)}


def test_final_goals_are_the_last_achieved():
    batch = holding(walk(5, truncated=[4]), hindsight=Hindsight(reached, None, 1, "final")).sample(30)
    assert seen(batch, ("observation", "desired_goal")) == {(5,)}


def test_an_n_step_return_stops_at_its_new_goal():
    hindsight = Hindsight(reached, terminated=reached, probability=1)
    batch = holding(walk(6, truncated=[5]), hindsight=hindsight, unit=NStep(3, 0.5)).sample(200)
    distance = batch["observation", "desired_goal"][:, 0] - batch["index"]
    assert torch.equal(batch["next", "reward"], torch.where(distance <= 3, 0.5 ** (distance - 1), 0))
    assert torch.equal(batch["discount"], torch.where(distance <= 3, 0, 0.125))


def test_a_slice_stops_at_its_new_goal():
    hindsight = Hindsight(reached, terminated=reached, probability=1)
    batch = holding(walk(6, truncated=[5]), hindsight=hindsight, unit=Slices(3)).sample(100)
    distance = batch["observation", "desired_goal"][:, 0, 0] - batch["index"][:, 0]
    assert torch.equal(batch["mask"].sum(1), distance.clamp(max=3).long())


def test_each_step_is_told_its_place_in_its_episode_also_after_a_load(tmp_path):
    data = steps(range(7), terminated=[2], truncated=[4])
    holding(data, returns=ReturnToGo(step_key="time")).save(tmp_path / "saved")
    batch = ReplayBuffer.load(tmp_path / "saved").sample(100)
    places = dict(zip(batch["index"].tolist(), batch["time"].tolist(), strict=True))
    assert places == {0: 0, 1: 1, 2: 2, 3: 0, 4: 1}
