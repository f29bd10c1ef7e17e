"""What a sweep is asked to do, from flags and a file: its own options, and the settings of each run."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from ..config import other_names, registry, settings, zoo
from ..config.base import Count, Size, describe
from ..errors import RunError, unknown

MOST_RUNS = 10_000
_ALGORITHMS = ("algorithm", "algorithms")
_OF_A_SEARCH = ("trials", "rungs", "confirm")
Axes = dict[str, list[Any]]
"""The values of each setting. A fixed one has a single value."""


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", use_attribute_docstrings=True))
class Options:
    metric: str = "eval_return"
    """What runs are compared by: a number from the last evaluation, or a column of metrics.csv."""
    minimize: bool = False
    """Lower values of the metric are better."""
    parallel: Count | None = None
    """Runs that train at once; by default as many as the cores hold. With 0, this process trains them."""
    parallel_backend: Literal["process", "ray", "slurm"] = "process"
    """Where runs train: process, ray or slurm. The last two need a shared file system."""
    ray_options: dict[str, Any] = field(default_factory=dict)
    """Ray's options for each run, such as '{num_gpus: 1}'."""
    slurm_options: dict[str, Any] = field(default_factory=dict)
    """Submitit's parameters for each run, such as '{partition: gpu, timeout_min: 240, gpus_per_node: 1}'."""
    detach: bool = False
    """With slurm: submit the runs of a grid and return. The same command later shows the results."""
    ranges: dict[str, Annotated[list[Any], Field(min_length=1)]] = field(default_factory=dict)
    """Search within these bounds or choices: '{lr: [1e-5, 1e-2], activation: [relu, tanh]}'."""
    trials: Annotated[Size, Field(le=MOST_RUNS)] | None = None
    """Settings that a search tries; by default 30. Without --ranges, it searches the algorithm's own."""
    rungs: Annotated[Size, Field(le=100)] = 4
    """A trial trains in this many parts, and may be pruned after each. With 1, none is pruned."""
    confirm: Annotated[Count, Field(le=1000)] = 5
    """Fresh seeds on which the winner of a search is trained again."""

    @property
    def searches(self) -> bool:
        return bool(self.ranges or self.trials)


@dataclasses.dataclass(frozen=True)
class Plan:
    algorithms: Sequence[str]
    axes: Axes
    options: Options
    zoo_file: Path | None = None

    @staticmethod
    def algorithms_of(named: Sequence[str], file: Path | None) -> list[str]:
        """Those of the command, or else those of the file."""
        if not named and file and not zoo.is_zoo_file(file):
            given = _read(file)
            named = [str(name) for key in _ALGORITHMS if key in given for name in _listed(given[key])]
        if not named:
            raise RunError("Name the algorithms, as in `rl sweep ppo sac --env Pendulum-v1 --seed 1 2 3`.")
        return _distinct(named)

    @classmethod
    def of(cls, algorithms: Sequence[str], file: Path | None, axes: Axes, options: dict[str, Any]) -> "Plan":
        """`axes` and `options` come from flags, and beat the file's."""
        is_zoo = file is not None and zoo.is_zoo_file(file)
        given = _read(file) if file and not is_zoo else {}
        given = {name: value for name, value in given.items() if name not in _ALGORITHMS}
        options = {name: given.pop(name) for name in option_help() if name in given} | options
        grid = given.pop("grid", {})
        from_file = {name: _values(name, value, algorithms) for name, value in given.items()} | grid
        beaten = {setting_of(algorithm, name) for algorithm in algorithms for name in axes} - {None}
        kept = {
            name: values
            for name, values in from_file.items()
            if not any(setting_of(algorithm, name) in beaten for algorithm in algorithms)
        }
        axes = {name: _distinct(values) for name, values in (kept | axes).items()}
        plan = cls(algorithms, axes, _validated(options), file if is_zoo else None)
        plan._check()
        return plan

    def runs(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each run's algorithm and settings. Seeds change last, so that early results cover the grid."""
        for seed in self.axes.get("seed", [None]):
            for algorithm in self.algorithms:
                names = [name for name in self.axes if name != "seed" and setting_of(algorithm, name)]
                for values in itertools.product(*(self.axes[name] for name in names)):
                    chosen = dict(zip(names, values, strict=True)) | ({} if seed is None else {"seed": seed})
                    yield algorithm, self.settings(algorithm, chosen)

    def settings(self, algorithm: str, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """As `rl train` takes them: under our names, and with `a.b` as the entry `b` of the mapping `a`."""
        plain = {name: value for name, value in chosen.items() if "." not in name}
        result = other_names.translated(plain, _described(algorithm))
        if self.zoo_file:
            result = zoo.read(self.zoo_file, algorithm, result) | result
        for name, value in chosen.items():
            if name not in plain:
                place, _, key = str(setting_of(algorithm, name)).partition(".")
                if not isinstance(result.setdefault(place, {}), Mapping):
                    raise RunError(f"{name} names an entry of {place}, but that is {result[place]!r:.80}.")
                result[place] = {**result[place], key: value}
        return result

    def _check(self) -> None:
        if "backend" in self.axes and "workers" not in self.axes and self.axes["backend"] != ["process"]:
            raise RunError("backend is for the workers of one run. For the runs, give --parallel-backend.")
        for name in [*self.axes, *self.options.ranges]:
            takers = require_setting(name, self.algorithms)
            if len(takers) < len(self.algorithms):
                logging.getLogger(__name__).warning("%s applies to %s alone.", name, ", ".join(takers))
        if empty := [name for name, values in self.axes.items() if not values]:
            raise RunError(f"{empty[0]} has no value, so there would be no run.")
        count = len(self.algorithms) * math.prod(map(len, self.axes.values()))
        if count > MOST_RUNS and not self.options.searches:
            raise RunError(f"The grid has {count:,} runs, but a sweep takes at most {MOST_RUNS:,}.")


@cache
def option_help() -> dict[str, str]:
    return {name: info.description for name, info in vars(Options)["__pydantic_fields__"].items()}


@cache
def _described(algorithm: str) -> dict[str, Any]:
    return describe(registry.find(algorithm).Config)


def setting_of(algorithm: str, name: str) -> str | None:
    """Our name for `name`, which may be another library's or name an entry, if the algorithm has it."""
    place, dot, key = name.partition(".")
    ours = other_names.our_name(place, _described(algorithm))
    return ours and ours + dot + key


def require_setting(name: str, algorithms: Sequence[str]) -> list[str]:
    """Those of the algorithms that have the setting. It is refused if none has."""
    if takers := [algorithm for algorithm in algorithms if setting_of(algorithm, name)]:
        return takers
    first = algorithms[0]
    other_names.translated({name: None}, _described(first))  # It says what to give instead.
    if reason := registry.find(first).Config.refused.get(name):
        raise RunError(f"{first} has no {name}: it {reason}.")
    known = [*option_help(), "grid", *(each for algorithm in algorithms for each in _described(algorithm))]
    raise unknown("setting", name, known, f"`rl sweep --help` and `rl train {first} --help` list them.")


def takes_list(name: str, algorithms: Sequence[str]) -> bool:
    """Whether one value of the setting can be a list."""

    def may_be_list(annotation: Any) -> bool:
        origin = get_origin(annotation)
        return origin in (tuple, list) or (origin is not dict and any(map(may_be_list, get_args(annotation))))

    algorithm = require_setting(name, algorithms)[0]
    return "." not in name and may_be_list(
        _described(algorithm)[str(setting_of(algorithm, name))][0].annotation
    )


def _values(name: str, value: Any, algorithms: Sequence[str]) -> list[Any]:
    """Outside `grid`, a list is several values unless it is one value of this setting."""
    if not isinstance(value, list):
        return [value]
    nested = any(isinstance(each, list) for each in value)
    return [value] if takes_list(name, algorithms) and not nested else value


def _read(file: Path) -> dict[str, Any]:
    given = dict(settings.read_settings(file))
    if isinstance(given.get("algorithm"), str):
        algorithm, saved = settings.read_saved(file)
        given = {"algorithm": algorithm, **saved}
    if not isinstance(grid := given.pop("grid", None) or {}, dict):
        raise RunError(f"grid in {file} should give a list of values for each setting: `seed: [1, 2, 3]`.")
    given["grid"] = {}
    for key, values in grid.items():
        name = underscored(key)
        if name in given or name in given["grid"]:
            raise RunError(f"{file} sets {name!r} twice.")
        if name in _ALGORITHMS:
            given[name] = values
        else:
            given["grid"][name] = _listed(values)
    return given


def underscored(name: object) -> str:
    place, dot, key = str(name).partition(".")
    return place.replace("-", "_") + dot + key


def _validated(given: dict[str, Any]) -> Options:
    if isinstance(given.get("ranges"), dict):
        given = given | {"ranges": {underscored(name): each for name, each in given["ranges"].items()}}
    try:
        options = TypeAdapter(Options).validate_python(given)
    except ValidationError as errors:
        error = errors.errors()[0]
        name, reason = ".".join(map(str, error["loc"])), error["msg"].replace("Input should", "it should")
        raise RunError(f"{name} is {error['input']!r:.80}, but {reason}.") from None
    for name, backend in {"ray_options": "ray", "slurm_options": "slurm", "detach": "slurm"}.items():
        if getattr(options, name) and options.parallel_backend != backend:
            raise RunError(f"{name} needs --parallel-backend {backend}.")
    if options.parallel == 0 and options.parallel_backend != "process":
        raise RunError(f"With --parallel 0 this process trains, and not {options.parallel_backend}.")
    if not options.searches and (names := [name for name in _OF_A_SEARCH if given.get(name) is not None]):
        raise RunError(f"{names[0]} is for a search. Add --ranges or --trials.")
    if options.searches and options.detach:
        raise RunError("A search cannot detach: this process chooses each trial from the results so far.")
    return options


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _distinct(values: Sequence[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())
