"""Every kind of memory keeps the same promises."""

import pytest
import torch
from torch.testing import assert_close

from rl_objectives.nn import GRU, LSTM, Transformer

KINDS = {
    "lstm": lambda: LSTM(3, 4, layers=2),
    "gru": lambda: GRU(3, 4, layers=2),
    "transformer": lambda: Transformer(3, 4, layers=2, heads=2, context=4),
}


@pytest.fixture(params=KINDS)
def memory(request):
    return KINDS[request.param]().double()


def inputs(memory, time, reset_rate):
    """A sequence, and a state from the middle of an episode."""
    x = torch.randn(3, 2 + time, 3, dtype=torch.float64)
    _, state = memory(x[:, :2], x.new_zeros(3, memory.state_size), torch.zeros(3, 2, dtype=torch.bool))
    return x[:, 2:].requires_grad_(), state.detach().requires_grad_(), torch.rand(3, time) < reset_rate


@pytest.mark.parametrize(("time", "reset_rate"), [(3, 0.0), (12, 0.0), (12, 0.3), (5, 1.0), (70, 0.02)])
def test_step_by_step_equals_the_whole_sequence(memory, time, reset_rate):
    x, first_state, is_init = inputs(memory, time, reset_rate)
    whole = memory(x, first_state, is_init)
    state, outputs = first_state, []
    for t in range(time):
        output, state = memory(x[:, t : t + 1], state, is_init[:, t : t + 1])
        outputs.append(output)
    stepped = torch.cat(outputs, 1), state
    assert whole[0].shape == (3, time, memory.out_features)
    assert_close(whole, stepped)
    direction, sources = torch.randn_like(whole[0]), [x, first_state, *memory.parameters()]
    assert_close(*(torch.autograd.grad(result[0], sources, direction) for result in (whole, stepped)))


def test_an_episode_starts_as_from_zeros_whatever_came_before(memory):
    x, state, is_init = inputs(memory, 6, 0.0)
    is_init[0, 4] = is_init[1, 0] = True
    state = state.detach().index_fill(0, torch.tensor(1), torch.nan)
    output, last = memory(x, state, is_init)
    for row, start in [(0, 4), (1, 0)]:
        episode = x[row : row + 1, start:]
        fresh = memory(episode, x.new_zeros(1, memory.state_size), is_init[2:, start:])
        assert_close((output[row, start:], last[row]), (fresh[0][0], fresh[1][0]))


def test_an_output_depends_on_its_episodes_past_and_nothing_else(memory):
    x, state, is_init = inputs(memory, 8, 0.0)
    is_init[0, 2] = True
    memory(x, state, is_init)[0][0, 5, 0].backward()
    assert x.grad.any(-1).nonzero().tolist() == [[0, 2], [0, 3], [0, 4], [0, 5]]


def test_each_transformer_layer_reaches_back_one_context():
    memory = KINDS["transformer"]().double()
    x, state, is_init = inputs(memory, 10, 0.0)
    memory(x, state, is_init)[0][0, 9, 0].backward()
    assert x.grad[0].any(-1).nonzero().flatten().tolist() == list(range(3, 10))


def test_compiles_whole(memory):
    arguments = inputs(memory, 3, 0.3)
    torch.compiler.reset()
    assert_close(torch.compile(memory, fullgraph=True, backend="eager")(*arguments), memory(*arguments))


def test_a_missing_time_dimension_is_named(memory):
    with pytest.raises(ValueError, match=r"x \[2, 3\].*\[batch, time, features\]"):
        memory(torch.zeros(2, 3), torch.zeros(2, memory.state_size), torch.zeros(2, dtype=torch.bool))
