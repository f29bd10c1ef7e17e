"""`Captured` on a step function of one's own: it equals plain torch, or is plain torch and says why."""

import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rl_trainers import Captured, Optimizer

pytestmark = pytest.mark.filterwarnings("ignore:This function runs in plain torch")


class Learner:
    def __init__(self, optimizer):
        torch.manual_seed(1)
        self.model = nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.ReLU(), nn.Linear(8, 2)
        )
        self.model[0].bias.requires_grad_(False)  # Its gradient is all rounding, which Adam would blow up.
        self.optimizer, self.calls = optimizer(self.model.parameters()), 0

    def step(self, x, *, scale=1.0):
        self.calls += 1
        choice = torch.distributions.Categorical(logits=self.model(x))
        loss = -(choice.log_prob(choice.sample()) * x[:, 0]).mean() * scale
        if isinstance(self.optimizer, Optimizer):
            self.optimizer.step(loss)
        else:
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            self.optimizer.step()
        return {"loss": loss.detach()}


def ours(**options):
    return lambda parameters: Optimizer(parameters, lr=0.01, max_grad_norm=0.1, **options)


def trained(optimizer, capture, change=lambda learner: None):
    learner, losses = Learner(optimizer), []
    step = Captured(learner.step) if capture else learner.step
    for number in range(12):
        if number == 6:
            change(learner)
        losses.append(step(torch.randn(16, 3), scale=2.0))
    return learner, step, (losses, learner.model.state_dict(), torch.get_rng_state())


@pytest.mark.parametrize(
    "optimizer",
    [
        ours(),
        ours(accumulate=2),
        ours(rule="adamw"),
        ours(rule="lion"),
        ours(rule="radam"),
        torch.optim.Adam,
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    ],
)
def test_a_training_step_equals_plain_torch_and_soon_runs_no_python(optimizer):
    learner, step, results = trained(optimizer, True)
    assert_close(results, trained(optimizer, False)[2])
    assert step.reason is None
    assert learner.calls <= 4


def halve_by_hook(learner):
    learner.model[4].register_forward_hook(lambda _, __, output: output / 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda learner: learner.model[4].weight.requires_grad_(False),
        lambda learner: learner.model.eval(),
        lambda learner: setattr(learner.model[2], "p", 0.5),
        lambda learner: learner.model.__setitem__(3, nn.Tanh()),
        lambda learner: learner.model.load_state_dict(Learner(ours()).model.state_dict()),
        lambda learner: setattr(learner.model[4].weight, "data", torch.ones(2, 8).tril()),
        lambda learner: learner.model.share_memory(),
        lambda learner: setattr(learner.optimizer, "lr", 0.05),
        lambda learner: setattr(learner.optimizer, "max_grad_norm", 1e-9),
        lambda learner: learner.optimizer.load_state_dict(Learner(ours()).optimizer.state_dict()),
        lambda learner: learner.model[4].weight.register_hook(torch.neg),
        halve_by_hook,
    ],
)
def test_a_change_between_calls_takes_effect(change):
    assert_close(trained(ours(), True, change)[2], trained(ours(), False, change)[2])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return x * (2 if self.count > 4 else 1)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x, _: x * x.sum().item(), "reads a tensor's value"),
        (lambda x, _: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda x, _: x[x > 0].sum(), "by a mask"),
        (lambda x, _: x.nonzero().sum(), "nonzero"),
        (lambda x, _: torch.from_numpy(np.cumsum(x.numpy())), "out of torch"),
        (lambda x, _: x + torch.tensor(x.tolist()), "out of torch"),
        (lambda x, counting: counting(x), "changes Counting.count"),
    ],
)
def test_what_cannot_be_recorded_runs_once_in_plain_torch(body, reason):
    def results(wrap):
        torch.manual_seed(0)
        total, counting = torch.zeros(4), Counting()
        step = wrap(lambda x: body(total.add_(x + torch.randn(4)).clone(), counting))
        return step, [step(torch.randn(4)) for _ in range(8)], total

    (captured, *got), (_, *wanted) = results(Captured), results(lambda function: function)
    assert_close(got, wanted, atol=0, rtol=0)
    assert reason in captured.reason


def test_numbers_from_outside_torch_show_in_the_second_call():
    numbers = iter(range(100))
    step = Captured(lambda x: x + torch.tensor(next(numbers)))
    assert [step(torch.zeros(())).item() for _ in range(3)] == [0, 1, 2]
    later = [step(torch.zeros(())).item() for _ in range(3)]
    assert later == [4, 5, 6]
    assert "does not do the same in each call" in step.reason


def test_gradients_for_a_step_outside_the_function_are_not_lost():
    model = nn.Linear(2, 1)
    twin, step = copy.deepcopy(model), Captured(lambda x: model(x).sum().backward())
    for x in torch.randn(4, 3, 2):
        step(x)
        twin(x).sum().backward()
    assert_close(model.weight.grad, twin.weight.grad)


def test_results_are_the_caller_s_and_arguments_change_as_in_python():
    def function(batch, extra):
        batch["x"].mul_(2)
        del batch["gone"]
        batch["next", "sum"] = batch["x"].sum(1)
        return batch, [extra[0].T + 1, None, "text"]

    step, kept = Captured(function), []
    for number in range(4):
        x = torch.full((2, 3), float(number)).T
        batch = TensorDict({"x": x, "gone": torch.zeros(3), "next": {"old": torch.ones(3)}}, [3])
        same, rest = step(batch, (torch.full((2, 2), number),))
        assert (same is batch, "gone" in batch, rest[1:], x[0, 0]) == (
            True,
            False,
            [None, "text"],
            2 * number,
        )
        kept.append((batch["next", "sum"], rest[0]))
    assert [(total[0].item(), grid[0, 0].item()) for total, grid in kept] == [(0, 1), (4, 2), (8, 3), (12, 4)]
    assert step.reason is None


def test_each_shape_gets_a_recording_until_they_never_repeat():
    step = Captured(torch.sum)
    assert [step(torch.ones(1 + n % 3)).item() for n in range(90)] == [1, 2, 3] * 30
    assert step.reason is None
    assert [step(torch.ones(n)).item() for n in range(4, 50)] == list(range(4, 50))
    assert "change from call to call" in step.reason


def test_random_numbers_are_torch_s_own_in_their_order():
    def draw(generator):
        own = torch.rand(3, generator=generator), torch.empty(20).normal_(1, 2, generator=generator)
        torch.randn(5)  # Unused, and still drawn.
        return (
            *own,
            torch.randint(2, 9, (4,)),
            torch.randperm(6),
            torch.randn_like(own[1]),
            own[0].bernoulli(),
        )

    def results(wrap):
        torch.manual_seed(3)
        generator = torch.Generator().manual_seed(4)
        step = wrap(lambda: draw(generator))
        return [step() for _ in range(4)], torch.get_rng_state(), generator.get_state()

    assert_close(results(Captured), results(lambda function: function), atol=0, rtol=0)


def test_the_function_s_own_error_reaches_the_caller_and_changes_nothing_twice():
    total = torch.zeros(())

    def function(x):
        total.add_(1)
        return x @ x

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        Captured(function)(torch.ones(2, 3))
    assert total == 1


def test_a_variable_that_the_function_names_may_change():
    factor, offset = 1.0, torch.zeros(())
    step = Captured(lambda x: x * factor + offset)
    results = []
    for number in range(9):
        factor = 2.0 if number == 4 else factor
        offset = torch.ones(()) if number == 7 else offset
        results.append(step(torch.ones(())).item())
    assert (results, step.reason) == ([1, 1, 1, 1, 2, 2, 2, 3, 3], None)


def test_it_follows_the_caller_s_modes():
    model = nn.Linear(3, 2)

    def act(x):
        return model(x.T.reshape(-1, 3)).softmax(-1).multinomial(1) * 0 + model(x).sum()

    step = Captured(act)
    for mode in (torch.inference_mode(), torch.no_grad(), torch.autocast("cpu")):
        for x in torch.randn(3, 4, 3):
            with mode:
                assert_close(step(x), act(x))
    assert step.reason is None


def test_falling_back_warns_once():
    step = Captured(lambda x: x.item())
    with pytest.warns(UserWarning, match="runs in plain torch: Python reads") as caught:
        assert [step(torch.ones(())) for _ in range(3)] == [1, 1, 1]
    assert len(caught) == 1
