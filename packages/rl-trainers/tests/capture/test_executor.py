"""The executor against torch, on each instruction set: seeded random programs, and each rule's gradient."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rl_trainers import Captured
from rl_trainers.capture import _executor
from rl_trainers.capture.native.lowering import Lowering

FLOATS = (torch.float32, torch.float64)
DTYPES = (
    *FLOATS,
    torch.float32,
    torch.float32,
    torch.int64,
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int8,
)
SIZES = (1, 1, 2, 3, 4, 5, 8, 9, 17, 33)


@pytest.fixture(autouse=True, params=_executor.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("RL_INSTRUCTION_SET", request.param)


@pytest.fixture
def in_torch(monkeypatch):
    """The operations that got no instructions."""
    left, original = [], Lowering._in_torch
    monkeypatch.setattr(
        Lowering, "_in_torch", lambda self, each: left.append(str(each.function)) or original(self, each)
    )
    return left


def assert_same(function, make_inputs, calls=3, **tolerance):
    """The first two calls record, and the third does not."""
    captured = Captured(function)
    for _ in range(calls):
        ours = make_inputs()
        theirs = [each.clone() for each in ours]
        assert_close((captured(*ours), ours), (function(*theirs), theirs), equal_nan=True, **tolerance)
        assert captured.reason is None


def whole_numbers(shape, dtype):
    """Small whole numbers keep sums and products exact, so that no rounding can tip a comparison."""
    values = torch.randint(-3, 4, shape).to(dtype)
    if dtype in FLOATS:
        for special in (math.nan, math.inf, -math.inf):
            values[torch.rand(shape) < 0.004] = special
    return values


def some_dim(choose, x):
    return choose.randrange(-max(x.ndim, 1), max(x.ndim, 1))


def sliced(choose, x):
    return x[
        tuple(
            slice(choose.randint(0, 1), choose.choice([None, None, -1]), choose.randint(1, 2))
            for _ in x.shape
        )
    ]


def positions(choose, size, *shape, low=0):
    return torch.tensor([choose.randrange(low, size) for _ in range(math.prod(shape))]).long().reshape(shape)


def indexed(choose, x):
    chosen = [choose.random() < 0.5 for _ in x.shape]
    shapes = [choose.choice([(3,), (2, 1), (1,)]) for _ in x.shape]
    parts = zip(x.shape, chosen, shapes, strict=True)
    return tuple(
        positions(choose, n, *shape, low=-n) if picked else slice(None) for n, picked, shape in parts
    )


def scattered(choose, x, y):
    dim = some_dim(choose, x)
    return x.scatter_add(dim, positions(choose, x.shape[dim], *x.shape), y.to(x.dtype).expand_as(x))


def written(choose, x, y):
    part = sliced(choose, x)
    choose.choice([part.copy_, part.add_, part.mul_, part.clamp_min_])(y.clone())
    return x


STEPS = [
    *(lambda c, x, y, f=f: f(x, y) for f in (torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum)),
    *(
        lambda c, x, y, f=f: f(x, y)
        for f in (torch.eq, torch.lt, torch.ge, torch.logical_and, torch.logical_xor)
    ),
    *(lambda c, x, y, f=f: f(x, y) for f in (torch.bitwise_and, torch.bitwise_or, torch.matmul)),
    *(
        lambda c, x, y, f=f: f(x)
        for f in (torch.neg, torch.abs, torch.relu, torch.sign, torch.isnan, torch.isinf)
    ),
    *(
        lambda c, x, y, f=f: f(x)
        for f in (torch.logical_not, torch.bitwise_not, torch.sum, torch.max, torch.any)
    ),
    *(
        lambda c, x, y, f=f: f(x, some_dim(c, x))
        for f in (torch.argmax, torch.argmin, torch.all, torch.cumsum)
    ),
    *(
        lambda c, x, y, f=f: f(x, c.sample(range(x.ndim), 2), c.random() < 0.5)
        for f in (torch.sum, torch.amin)
    ),
    lambda c, x, y: x.max(some_dim(c, x))[c.randint(0, 1)],
    lambda c, x, y: c.choice([torch.add, torch.mul, torch.gt, torch.ne])(x, c.choice([2, -1, 0.5, True])),
    lambda c, x, y: c.choice([torch.remainder, torch.floor_divide])(x, c.choice([2, -3])),
    lambda c, x, y: torch.where(x > 0, x, y),
    lambda c, x, y: x.masked_fill(y.bool(), 2),
    lambda c, x, y: x.clamp(-1, 2),
    lambda c, x, y: x.nan_to_num(1, 2, -2).to(c.choice(DTYPES[:6])),
    lambda c, x, y: x.permute(c.sample(range(x.ndim), x.ndim)),
    lambda c, x, y: x.unsqueeze(some_dim(c, x)),
    lambda c, x, y: x.expand(2, *x.shape).reshape(-1),
    lambda c, x, y: x.select(some_dim(c, x), 0),
    lambda c, x, y: sliced(c, x),
    lambda c, x, y: x.narrow(some_dim(c, x), 0, 0),
    lambda c, x, y: torch.cat((x, y.expand_as(x), x), some_dim(c, x)),
    lambda c, x, y: torch.stack((x, y.expand_as(x)), some_dim(c, x)),
    lambda c, x, y: x.roll(c.randint(-9, 9), some_dim(c, x)).flip(some_dim(c, x)),
    lambda c, x, y: F.pad(x, (c.randint(0, 2), c.randint(-1, 2)), value=1),
    lambda c, x, y: x[indexed(c, x)],
    lambda c, x, y: x.index_select(-1, positions(c, x.shape[-1], 5)),
    lambda c, x, y: x.gather(0, positions(c, len(x), 2, *x.shape[1:])),
    lambda c, x, y: x.index_put((positions(c, len(x), 4),), x[0], accumulate=True),
    lambda c, x, y: x.index_put_((positions(c, len(x), 1),), y.to(x.dtype, copy=True)),
    lambda c, x, y: x.transpose(-1, -2) @ x,
    *[scattered, written, written] * 2,
]


def perform(step, seed, values):
    choose = random.Random(seed)
    return STEPS[step](choose, choose.choice(values), choose.choice(values))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_gives_torch_s_results_and_writes(seed):
    choose = random.Random(seed)
    shape = [choose.choice(SIZES) for _ in range(choose.randint(1, 3))]
    layouts = [([choose.choice([n, n, n, 1]) for n in shape], choose.choice(DTYPES)) for _ in range(4)]

    def make_inputs():
        return [whole_numbers(*layout) for layout in layouts]

    program, values = [], make_inputs()
    while len(program) < 25:
        step = choose.randrange(len(STEPS)), choose.getrandbits(32)
        try:
            result = perform(*step, values)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue  # Torch refuses these shapes or types.
        program.append(step)
        values += [result] * (result.numel() < 50_000 and result.ndim < 6)

    def function(*inputs):
        values = list(inputs)
        for step in program:
            result = perform(*step, values)
            values += [result] * (result.numel() < 50_000 and result.ndim < 6)
        return values[4 :: 1 + seed % 3]

    assert_same(function, make_inputs)


EDGES = [
    0.0,
    -0.0,
    1e-30,
    -1e-8,
    1e-4,
    1,
    -1,
    9.1,
    20.5,
    -20.5,
    87,
    88.7,
    89,
    -87,
    -110,
    3e38,
    math.inf,
    -math.inf,
]
ELEMENTARY = "exp expm1 log log1p tanh sigmoid sqrt rsqrt erf sin cos floor ceil round atanh reciprocal"


@pytest.mark.parametrize("dtype", FLOATS)
def test_elementary_functions_are_right_to_a_few_units_in_the_last_place(dtype, in_torch):
    spread = torch.randn(4000) * torch.logspace(-6, 2, 4000)
    x = torch.cat((spread, torch.tensor([*EDGES, math.nan]))).to(dtype)
    results = Captured(lambda x: {name: getattr(torch, name)(x) for name in ELEMENTARY.split()})(x)
    exact = {name: getattr(torch, name)(x.double()).to(dtype) for name in results}
    assert_close(results, exact, rtol=6 * torch.finfo(dtype).eps, atol=2e-38, equal_nan=True)
    assert results["tanh"].nan_to_num().abs().max() == 1
    assert in_torch == []


DIFFERENTIABLE = {
    **{
        name: getattr(F, name)
        for name in ("relu", "elu", "gelu", "silu", "mish", "leaky_relu", "tanh", "sigmoid")
    },
    "softplus": lambda x: F.softplus(x * 9, beta=2),
    "softmax": lambda x: x.softmax(0) + x.softmax(-1) + x.log_softmax(1) + x.logsumexp(1, keepdim=True),
    "moments": lambda x: x.var(1, keepdim=True) * x.std() + torch.var_mean(x, 0, correction=0)[0],
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:], x[0] * 2, x[1]) + F.layer_norm(x, x.shape[2:]),
    "losses": lambda x: (
        F.mse_loss(x, x.flip(0)) + F.smooth_l1_loss(x, x.roll(1, 1), reduction="none", beta=0.5)
    ),
    "logistic": lambda x: F.binary_cross_entropy_with_logits(x, (x.detach().flip(1) > 0).float()),
    "extremes": lambda x: x.amax(1) + x.min(1).values + x.clamp(-0.5, 0.5)[:, 0],
    "slices": lambda x: x[1:, ::2].sum() * x[..., -1] + x[torch.tensor([0, 0, -1])][..., 0],
    "blends": lambda x: (
        torch.lerp(x, x.flip(0), x.sigmoid()).addcmul(x, x, value=2).addcdiv(x, x.exp() + 1).tanh() ** 2
    ),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_rule_and_its_gradient_equal_torch_s(name, in_torch):
    def with_gradient(x):
        y = DIFFERENTIABLE[name](x := x.clone().requires_grad_())
        return y.detach(), torch.autograd.grad(y.sin().sum(), x)

    assert_same(with_gradient, lambda: [torch.randn(3, 5, 19)], atol=1e-4, rtol=1e-4)
    assert in_torch == []


@pytest.mark.parametrize("seed", range(12))
def test_products_of_any_size_and_layout_are_exact_on_whole_numbers(seed, in_torch):
    choose = random.Random(seed)

    def matrix(rows, columns):
        layout = choose.randrange(3)
        values = torch.randint(
            -3, 4, (2, columns, rows) if layout == 1 else (2, rows, columns * (1 + layout))
        ).float()
        return values, lambda x: x.mT if layout == 1 else x[..., :: 1 + layout]

    for _ in range(8):
        rows, columns, depth = (
            choose.choice([1, 2, 3, 4, 5, 7, 16, 31, 50, 64, 67, 100, 300]) for _ in range(3)
        )
        inputs, views = zip(matrix(rows, depth), matrix(depth, columns), matrix(rows, columns), strict=True)
        inputs[0][0, 0, 0] = math.nan

        def products(*inputs, views=views):
            a, b, c = (view(x) for view, x in zip(views, inputs, strict=True))
            biased = torch.addmm(c[0, 0], a[0], b[0]).relu(), torch.addmm(c[1, :, :1], a[1], b[1])
            return a @ b, torch.baddbmm(c, a, b), a[0] @ b[0, :, 0], *biased

        assert_same(products, lambda inputs=inputs: inputs, calls=1, atol=0, rtol=0)
    assert in_torch == []


def test_a_long_sum_loses_no_more_than_torch_s():
    x = torch.rand(2_000_003)
    total, columns = Captured(lambda x: (x.sum(), x[3:].view(-1, 10).sum(0)))(x)
    assert_close(total.double(), x.double().sum(), rtol=1e-6, atol=0)
    assert_close(columns.double(), x[3:].double().view(-1, 10).sum(0), rtol=1e-6, atol=0)


def test_where_selects_and_nan_goes_through_all_else():
    def function(x):
        return torch.where(x.isnan(), 0.0, x), x * 0, x.relu(), x.clamp(0, 1), x.amax(), x.argmin(), x.tanh()

    assert_same(function, lambda: [torch.tensor([1.0, math.nan, -2.0] * 20)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i],
        lambda x, i: x.gather(1, i.expand(3, 1)),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x.scatter_add(0, i.expand(1, 3), x),
        lambda x, i: F.one_hot(i, 3),
    ],
)
@pytest.mark.parametrize("index", [3, -4, 2**62])
def test_an_index_out_of_bounds_is_refused_when_the_program_runs(function, index):
    captured, x = Captured(function), torch.ones(3, 3)
    for _ in range(2):
        captured(x, torch.tensor([2]))
    with pytest.raises(IndexError, match=f"index {index} is out of bounds for size 3"):
        captured(x, torch.tensor([index]))


def test_division_of_whole_numbers_by_zero_is_refused():
    captured = Captured(torch.remainder)
    for divisor in (2, -1):
        assert captured(torch.tensor([-(2**63)]), torch.tensor([divisor])).item() == 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        captured(torch.tensor([1]), torch.tensor([0]))


FLOAT, WHOLE = 0, 2


@pytest.mark.parametrize(
    ("add", "fault"),
    [
        (lambda p: p.add_map([5], [(0, 0, [1], FLOAT), (1, 0, [1], FLOAT)], []), "past its memory"),
        (lambda p: p.add_map([4], [(0, 1, [1], FLOAT), (1, 0, [1], FLOAT)], []), "past its memory"),
        (lambda p: p.add_map([4], [(0, 3, [-1], FLOAT), (1, 0, [1], FLOAT)], []), "negative"),
        (lambda p: p.add_map([4], [(0, 0, [2**62], FLOAT), (1, 0, [1], FLOAT)], []), "too large"),
        (lambda p: p.add_map([4], [(2, 0, [1], FLOAT), (1, 0, [1], FLOAT)], []), "no such block"),
        (lambda p: p.add_map([2, 2], [(0, 0, [1], FLOAT), (1, 0, [1], FLOAT)], []), "do not fit"),
        (lambda p: p.add_map([2], [(0, 0, [1], FLOAT), (1, 0, [1], WHOLE)], []), "one type"),
        (lambda p: p.add_map([2], [(0, 0, [1], FLOAT), (1, 0, [1], WHOLE)], [("exp", FLOAT, [1])]), "no exp"),
        (lambda p: p.add_map([2], [(0, 0, [1], FLOAT)], [("exp", FLOAT, [1])]), "not computed"),
        (lambda p: p.add_reduce("sum", 2, 3, 1, (0, 0, [1], FLOAT), (1, 0, [1], FLOAT)), "past its memory"),
        (
            lambda p: p.add_product(1, 2, 2, 3, *[(0, 0, [0, 2, 1], FLOAT)] * 3, None, False),
            "past its memory",
        ),
        (
            lambda p: p.add_index(
                "gather", [1], (0, 0, [1], FLOAT), (1, 0, [1], WHOLE), (0, 0, [0], FLOAT), 1, 5
            ),
            "past its memory",
        ),
        (
            lambda p: p.add_call(_executor.Program(_executor.instruction_sets()[0], [20], []), [(0, 0)]),
            "past its",
        ),
        (lambda p: p.run(0, 0), "needs its arguments"),
    ],
)
def test_an_instruction_that_would_leave_its_memory_is_refused_when_it_is_added(add, fault):
    program = _executor.Program(_executor.instruction_sets()[0], [16, 16], [])
    with pytest.raises(ValueError, match=fault):
        add(program)
    assert len(program) == 0
