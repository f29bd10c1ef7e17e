"""Builds a task from the few strings that name it on a command line."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..conversations import hold_out, read_rows
from ..conversations.examples import prompt_in
from ..conversations.messages import text_of
from ..conversations.rows import located, require
from ..tools import Toolbox
from . import answers
from .generated import arithmetic, countdown
from .reward_model import RewardModel
from .rewards import load_function
from .task import RETHINK_PROMPT, Prompt, Task

_GSM8K_REQUEST = "\n\nReason step by step, and end with a line of the form: #### NUMBER"
_REWARDS: dict[str, Callable[..., float]] = {
    "exact": answers.exact,
    "number": answers.number,
    "math": answers.math,
}


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What to train on and how replies are rewarded."""

    task: str = "arithmetic"
    """arithmetic, countdown, gsm8k, ifeval, a file of prompts, hub:OWNER/NAME, env:ID or env:file.py:make."""
    task_options: dict[str, Any] = field(default_factory=dict)
    """Options of a built-in task, or arguments of an env."""
    reward: str | None = None
    """file.py:function, module:function, exact, number, math, ifeval or model:FOLDER."""
    reward_options: dict[str, Any] = field(default_factory=dict)
    """Fixed arguments of the reward function; device and batch_size for a reward model."""
    columns: dict[str, str] = field(default_factory=dict)
    """The file's name for each column that it names differently: {"prompt": "query"}."""
    held_out: int = 200
    """Prompts kept out of training to measure on; at most a fifth of all."""
    held_out_file: str | None = None
    """A file or hub dataset to measure on instead."""
    system_prompt: str | None = None
    """Put before every prompt, in place of the chat template's default."""
    rethink: int = 0
    """How many more tries follow a reply whose reward is below rethink_below."""
    rethink_below: float = 1.0
    """The reward of a reply that needs no other try."""
    rethink_prompt: str = RETHINK_PROMPT
    """What the model is told after a wrong reply."""
    tools: tuple[str, ...] = ()
    """Any of python, browser:HOST[,HOST], mcp:COMMAND, mcp:URL and file.py:function."""
    tool_format: str = "json"
    """The form of call that the model is shown: json or xml."""
    max_turns: int = 8
    """The most replies in an episode."""


def make_task(config: TaskConfig | str, **options: Any) -> Task:
    """The task that `config` names. `options` are added to its `task_options`."""
    config = TaskConfig(task=config) if isinstance(config, str) else config
    options = {**config.task_options, **options}
    task = _named(config, options)
    reward = task.reward if config.reward is None else _reward(config.reward, config.reward_options)
    if config.reward is None and reward is not None and config.reward_options:
        reward = partial(reward, **config.reward_options)
    if reward is None and task.env is None:
        raise ValueError(f"{config.task} needs a reward: file.py:function, model:FOLDER or {list(_REWARDS)}.")
    train, held_out = _split(task, config)
    _check_answers(reward, [*train, *held_out])
    names = ("system_prompt", "rethink", "rethink_below", "rethink_prompt", "max_turns")
    built = Task(train, held_out, reward, task.env, **{name: getattr(config, name) for name in names})
    if config.tools:  # last, as nothing would stop their servers if a check above failed
        built.tools = Toolbox.from_names(config.tools, config.tool_format, load_function)
    return built


def read_prompts(source: str, columns: Mapping[str, str] | None = None) -> list[Prompt]:
    """The prompts of a file or hub dataset. A reply at the end of one becomes its `solution`."""
    prompts = []
    for row in read_rows(source, columns):
        with located(row.origin):
            messages, data = prompt_in(row), row.data
            if messages[-1]["role"] == "assistant":
                data = {"solution": text_of(messages.pop()), **data}
            if not any(message["role"] == "user" for message in messages):
                raise ValueError("The prompt has no user message.")
        prompts.append(Prompt(messages, data, row.origin))
    return prompts


@dataclass
class _Parts:
    prompts: list[Prompt]
    reward: Callable[..., Any] | None = None
    env: Callable[[], Any] | None = None
    test: list[Prompt] | None = None


def _named(config: TaskConfig, options: dict[str, Any]) -> _Parts:
    name, read = config.task, partial(read_prompts, columns=config.columns)
    if name.startswith("env:"):
        return _env(name, **options)
    if name.startswith("hub:") or Path(name).suffix:
        if options:
            raise ValueError(f"Found the task options {list(options)}, but a file of prompts takes none.")
        return _Parts(read(name))
    makers: dict[str, Callable[..., Any]] = {
        "arithmetic": arithmetic,
        "countdown": countdown,
        "gsm8k": partial(_gsm8k, read),
    }
    if name not in makers:
        nearest = difflib.get_close_matches(name, makers, cutoff=0)
        raise ValueError(
            f"Found the task {name!r}, but need {', '.join(nearest)}, a file, hub:... or env:..."
        )
    known = inspect.signature(makers[name]).parameters
    if unknown := [option for option in options if option not in known]:
        raise ValueError(f"The task {name} has no option {unknown[0]!r}. It has {', '.join(known)}.")
    made = makers[name](**options)
    return made if isinstance(made, _Parts) else _Parts(*made)


def _gsm8k(
    read: Callable[[str], list[Prompt]],
    source: str = "hub:openai/gsm8k:main",
    request: str = _GSM8K_REQUEST,
) -> _Parts:
    require("math_verify", "math-verify")

    def asked(source: str) -> list[Prompt]:
        return [replace(p, messages=[{"role": "user", "content": p.text + request}]) for p in read(source)]

    return _Parts(
        asked(source),
        answers.math,
        test=asked(f"{source}@test") if source == "hub:openai/gsm8k:main" else None,
    )


def _env(name: str, size: int = 10_000, **arguments: Any) -> _Parts:
    target = name.removeprefix("env:")
    make = load_function(target) if ":" in target else partial(require("gymnasium").make, target)
    seeds = [Prompt([], {"seed": seed, "group": seed}, f"{name}, seed {seed}") for seed in range(size)]
    return _Parts(seeds, env=partial(make, **arguments))


def _reward(name: str, options: dict[str, Any]) -> Callable[..., Any]:
    if name.startswith("model:"):
        return RewardModel(name.removeprefix("model:"), **options)
    if name not in _REWARDS and ":" not in name:
        raise ValueError(
            f"Found the reward {name!r}; need file.py:function, model:FOLDER or {list(_REWARDS)}."
        )
    return partial(_REWARDS.get(name) or load_function(name), **options)


def _split(parts: _Parts, config: TaskConfig) -> tuple[list[Prompt], list[Prompt]]:
    def key(prompt: Prompt) -> str:
        return repr(prompt.data.get("group", prompt.messages))

    test = read_prompts(config.held_out_file, config.columns) if config.held_out_file else parts.test
    if test is None:
        return hold_out(parts.prompts, min(config.held_out, len(parts.prompts) // 5), key=key)
    test = test if config.held_out_file else test[: config.held_out]
    seen = {repr(prompt.messages) for prompt in test}
    return [prompt for prompt in parts.prompts if repr(prompt.messages) not in seen], test


def _check_answers(reward: Any, prompts: list[Prompt]) -> None:
    if getattr(reward, "func", reward) is answers.number:
        for prompt in prompts:
            if prompt.data.get("answer") not in (None, ""):
                with located(prompt.origin):
                    answers.as_number(prompt.data["answer"])
