"""Returns and advantages against their definitions as forward sums, in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rl_objectives import functional as rl

GAMMA, LMBDA = 0.9, 0.8


def make_rollout(time, seed=0, rows=3):
    generator = torch.Generator().manual_seed(seed)
    reward, value, next_value, log_ratio = torch.randn(
        4, rows, time, generator=generator, dtype=torch.float64
    )
    terminated, truncated = torch.rand(2, rows, time, generator=generator) < 0.15
    return [reward, value, next_value, terminated, truncated, log_ratio]


def estimates(reward, value, next_value, terminated, truncated, log_ratio, mask=None):
    flags, all_five = (terminated, truncated), (reward, value, next_value, terminated, truncated)
    return [
        *rl.gae(*all_five, gamma=GAMMA, lmbda=LMBDA, mask=mask),
        rl.td_lambda(reward, next_value, *flags, GAMMA, LMBDA, mask=mask),
        rl.td_one(reward, next_value, *flags, GAMMA, mask=mask),
        rl.reward_to_go(reward, *flags, GAMMA, mask=mask),
        *rl.vtrace(*all_five, log_ratio, GAMMA, LMBDA, max_rho=1.3, max_c=0.9, mask=mask),
        rl.retrace(*all_five, log_ratio, GAMMA, LMBDA, mask=mask),
    ]


def by_definition(reward, value, next_value, terminated, truncated, log_ratio):
    """`estimates` for one row, as `[estimate, time]`."""
    time, ratio = len(reward), log_ratio.detach().exp().tolist()
    bootstrap = [0.0 if terminated[t] else next_value[t] for t in range(time)]
    error = [reward[t] + GAMMA * bootstrap[t] - value[t] for t in range(time)]

    def rest(t):
        return range(t, next(s for s in range(t, time) if terminated[s] or truncated[s] or s == time - 1) + 1)

    def n_step(t, last):
        rewards = sum(GAMMA ** (s - t) * reward[s] for s in range(t, last + 1))
        return rewards + GAMMA ** (last + 1 - t) * bootstrap[last]

    def traced(t, weight):
        return sum((GAMMA * LMBDA) ** (s - t) * weight(s) * error[s] for s in rest(t))

    def v_trace(t):
        return value[t] + traced(t, lambda s: min(ratio[s], 1.3) * product(ratio[t:s], 0.9))

    def column(t):
        last = rest(t)[-1]
        shorter = sum((1 - LMBDA) * LMBDA ** (s - t) * n_step(t, s) for s in range(t, last))
        later = GAMMA * (v_trace(t + 1) - value[t + 1]) if t < last else 0.0
        advantage = traced(t, lambda s: 1.0)
        return [
            advantage,
            advantage + value[t],
            shorter + LMBDA ** (last - t) * n_step(t, last),
            n_step(t, last),
            sum(GAMMA ** (s - t) * reward[s] for s in rest(t)),
            min(ratio[t], 1.3) * (error[t] + later),
            v_trace(t),
            value[t] + traced(t, lambda s: product(ratio[t + 1 : s + 1], 1.0)),
        ]

    return torch.stack([torch.stack(column(t)) for t in range(time)], -1)


def product(ratios, limit):
    return min(ratios[0], limit) * product(ratios[1:], limit) if ratios else 1.0


@pytest.mark.parametrize("time", [1, 2, 3, 4, 5, 8, 9, 19])
def test_values_and_gradients_match_the_definitions(time):
    rollout = make_rollout(time, seed=time)
    for flag in rollout[3:5]:
        flag[0] = False  # one trace as long as the rollout
    without_gradients = torch.stack(estimates(*rollout), 1)
    inputs = [x.requires_grad_() for x in rollout[:3]]
    ours = torch.stack(estimates(*rollout), 1)
    expected = torch.stack([by_definition(*row) for row in zip(*rollout, strict=True)])
    assert_close([ours, without_gradients], [expected, expected])
    direction = torch.randn_like(ours)
    assert_close(
        torch.autograd.grad(ours, inputs, direction), torch.autograd.grad(expected, inputs, direction)
    )


@given(time=st.integers(1, 40), data=st.data())
def test_nan_padding_on_either_side_changes_nothing(time, data):
    start = data.draw(st.integers(0, time - 1))
    end = data.draw(st.integers(start + 1, time))
    rollout = make_rollout(time, seed=time)
    mask = torch.zeros(3, time, dtype=torch.bool)
    mask[:, start:end] = True
    padded = [x.masked_fill(~mask, torch.nan) if x.is_floating_point() else x for x in rollout]
    ours = torch.stack(estimates(*padded, mask))
    assert_close(ours[..., start:end], torch.stack(estimates(*(x[:, start:end] for x in rollout))))
    assert (ours[:, ~mask] == 0).all()


@pytest.mark.parametrize(
    ("terminated", "truncated", "final_value", "expected"),
    [
        (False, True, 10.0, 10.0),
        (True, False, 10.0, 1.0),
        (True, True, 10.0, 1.0),
        (True, False, torch.nan, 1.0),
    ],
)
def test_only_termination_stops_the_bootstrap(terminated, truncated, final_value, expected):
    reward, next_value = torch.tensor([1.0, 100.0]), torch.tensor([final_value, 100.0])
    flags = torch.tensor([terminated, False]), torch.tensor([truncated, False])
    assert rl.td_target(reward, next_value, flags[0], gamma=0.9)[0] == expected
    assert rl.gae(reward, torch.zeros(2), next_value, *flags, gamma=0.9)[1][0] == expected
    assert rl.td_lambda(reward, next_value, *flags, gamma=0.9)[0] == expected


def test_lambda_return_is_differentiable_in_a_per_step_discount():
    reward, _, next_value, terminated, truncated, noise = make_rollout(7, rows=2)
    inputs = reward.requires_grad_(), noise.sigmoid().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda r, g: rl.td_lambda(r, next_value, terminated, truncated, g), inputs
    )


def test_any_number_of_batch_dimensions_and_inputs_left_unchanged():
    rollout = make_rollout(6, rows=4)
    copies = [x.clone() for x in rollout]
    flat = torch.stack(estimates(*rollout))
    assert_close(torch.stack(estimates(*(x.view(2, 2, 6) for x in rollout))).flatten(1, 2), flat)
    assert_close(torch.stack(estimates(*(x[0] for x in rollout))), flat[:, 0])
    assert_close(torch.stack(torch.vmap(estimates)(*rollout)), flat)
    assert_close(rollout, copies, rtol=0, atol=0)


@pytest.mark.parametrize("argument", range(5))
def test_a_column_among_rows_is_refused(argument):
    arguments = make_rollout(3)[:5]
    arguments[argument] = arguments[argument].unsqueeze(-1)
    with pytest.raises(ValueError, match=r"\[3, 3, 1\]"):
        rl.gae(*arguments)


def test_estimates_compile_whole():
    rollout = make_rollout(5)
    assert_close(torch.compile(estimates, fullgraph=True, backend="eager")(*rollout), estimates(*rollout))
