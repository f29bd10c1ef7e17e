"""The settings that every run has, and the value types that algorithms declare theirs with.

A config is a frozen dataclass that validates itself. The string under a field is its line in `--help`.
Its type says what changing it on resume does: see `changes`.
"""

import ast
import copy
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field, is_dataclass
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass, is_pydantic_dataclass

from ..runs.migrations import LARGEST_REAL
from .changes import Changeable, Rescored


def _number(value: Any) -> Any:
    """Lets a quoted `1e6` count as whole, and keeps `true` from counting as 1."""
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _within_float32(value: float) -> float:
    if value and not 1 / LARGEST_REAL <= abs(value) <= LARGEST_REAL:
        raise ValueError(f"its size should lie between {1 / LARGEST_REAL:g} and {LARGEST_REAL:g}, or be 0")
    return value


_Number, _Real = BeforeValidator(_number), AfterValidator(_within_float32)
Count = Annotated[int, Field(ge=0, le=10**15), _Number]
Size = Annotated[int, Field(ge=1, le=10**6), _Number]
Width = Annotated[int, Field(ge=1, le=2**15), _Number]
Real = Annotated[float, _Number, _Real]
Positive = Annotated[float, Field(gt=0), _Number, _Real]
NonNegative = Annotated[float, Field(ge=0), _Number, _Real]
Fraction = Annotated[float, Field(ge=0, le=1), _Number]
Ranges = Mapping[str, tuple[Any, ...] | None]
"""For each setting, its lowest and highest value, or the words to choose from. None takes a range away."""


@dataclass(
    frozen=True,
    kw_only=True,
    config=ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True),
)
class Config:
    """What the trainer itself reads."""

    refused: ClassVar[Mapping[str, str]] = {}
    """Settings of other algorithms that people may try here, each with the reason why it has no meaning."""
    tunable: ClassVar[Ranges] = {"lr": (1e-5, 1e-2)}
    """The hyperparameters that evolution may change. A subclass adds to those of its bases."""
    resizable: ClassVar[Ranges] = {}
    """The same for networks' sizes. A list's range is that of each entry, and `NAME.depth` of its length."""
    scalars_only: ClassVar[bool] = False
    """Whether evolution must leave the networks and their weights alone."""

    steps: Changeable[Count] = 100_000
    """Steps to train for, summed over all envs and rounded up to a whole rollout."""
    seed: Annotated[int, Field(ge=0, lt=2**32), _Number] = 0
    """The same seed gives the same run."""
    device: Changeable[str] = "cpu"
    """Where the networks live: cpu, cuda, cuda:1, ..."""
    threads: Changeable[Annotated[int, Field(ge=1, le=1024), _Number]] = 1
    """Threads for torch. Small networks are fastest on one."""
    lr: Positive = 3e-4
    """The learning rate."""
    max_grad_norm: Positive | None = None
    """Gradients are scaled down to this norm."""
    schedules: Changeable[dict[str, dict[Count, Real]]] = field(default_factory=dict)
    """A setting's values at some steps, joined by straight lines: '{entropy_coef: {0: 0.01, 1e5: 0}}'."""
    optimizer: str = "adam"
    """The name of an optimizer in torch.optim, such as adamw, rmsprop or sgd; or lion."""
    optimizer_options: Changeable[dict[str, Any]] = field(default_factory=dict)
    """Its keyword arguments, such as '{weight_decay: 0.01}'."""
    accumulate: Changeable[Size] = 1
    """Batches whose mean gradient makes one move of the weights."""
    precision: Changeable[Literal["float32", "bfloat16"]] = "float32"
    """With bfloat16 the networks compute in that type, while weights and losses stay in float32."""
    eager: Changeable[bool] = False
    """Run plain torch. By default, a CPU captures acting and the update, and runs them natively."""
    compile: Changeable[bool] = False
    """On a GPU, capture acting and the update in CUDA graphs, which are then launched as a whole."""
    log_every: Changeable[Size] = 1000
    """Steps between rows of metrics.csv."""
    loggers: Changeable[tuple[Literal["tensorboard", "wandb", "mlflow", "trackio"], ...]] = ()
    """Where those rows go as well: tensorboard, wandb, mlflow, trackio."""
    logger_options: Changeable[dict[str, dict[str, Any]]] = field(default_factory=dict)
    """Keyword arguments for each logger, such as '{wandb: {project: robots}}'."""
    checkpoint_seconds: Positive = 60.0
    """Seconds of training between checkpoints."""
    keep_checkpoints: Changeable[Size] = 1
    """How many of the latest checkpoints stay. The one with the best evaluation stays too."""
    eval_every: Changeable[Count] = 0
    """Steps between evaluations during training; 0 for none."""
    eval_episodes: Rescored[Size] = 10
    """Episodes in one evaluation."""
    target_return: Real | None = None
    """Stop once an evaluation reaches this; without eval_every, once the last 20 training episodes do."""
    best_by: Rescored[str] = "return"
    """The score for the best checkpoint and early stopping: return, length or a tracked measure."""
    best_mode: Rescored[Literal["max", "min"]] = "max"
    """Whether the highest score is the best, or the lowest: max or min."""
    target_score: Real | None = None
    """Stop once an evaluation's score is as good as this."""
    patience: Changeable[Size | None] = None
    """Stop after this many evaluations in a row without a better score."""
    min_delta: NonNegative = 0.0
    """For patience: a score counts as better if it is so by more than this."""


def with_values(config: Any, **values: Any) -> Any:
    """A copy for a part of an algorithm. It is not validated again, so scheduled settings stay scheduled."""
    changed = copy.copy(config)
    vars(changed).update(values)
    return changed


def declared(config_type: type, attribute: str) -> dict[str, Any]:
    """The ranges in `tunable` or `resizable`, with those of the base classes."""
    ranges: dict[str, Any] = {}
    for cls in reversed(config_type.__mro__):
        ranges |= vars(cls).get(attribute, {})
    return ranges


def describe(config_type: type[Config]) -> dict[str, tuple[Any, str]]:
    """Each setting's field and help line. A field that only changes a default keeps its parent's line."""
    described: dict[str, tuple[Any, str]] = {}
    for cls in reversed(config_type.__mro__):
        if is_dataclass(cls) and not is_pydantic_dataclass(cls):
            described |= {name: (None, text) for name, text in _field_docstrings(cls).items()}
        for name, info in vars(cls).get("__pydantic_fields__", {}).items():
            inherited = described.get(name, (None, ""))[1]
            described[name] = (info, info.description or inherited)
    return described


def _field_docstrings(cls: type) -> dict[str, str]:
    """Pydantic does not read those of a plain dataclass, such as a lower layer's that a config inherits."""
    statements: Any = ast.parse(inspect.getsource(cls)).body[0]
    return {
        declaration.target.id: text.value.value
        for declaration, text in pairwise(statements.body)
        if isinstance(declaration, ast.AnnAssign) and isinstance(declaration.target, ast.Name)
        if isinstance(text, ast.Expr) and isinstance(text.value, ast.Constant)
        if isinstance(text.value.value, str)
    }
