"""Builds a task from the few strings that name it on a command line."""

import difflib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..conversations.examples import prompt_in
from ..conversations.messages import text_of
from ..conversations.rows import read_rows
from ..conversations.splits import hold_out
from ..errors import located, require
from ..tools import MCP, Browser, Python, Toolbox
from .answers import as_number, exact, number
from .generated import arithmetic, countdown
from .ifeval import detectors, ifeval, instructions
from .math_answers import math, verifier
from .reward_model import RewardModel
from .rewards import load_function
from .task import RETHINK_PROMPT, Prompt, Task

_GSM8K = "hub:openai/gsm8k:main"
_GSM8K_REQUEST = "\n\nReason step by step, and end with a line of the form: #### NUMBER"
_REWARDS: dict[str, Callable[..., float]] = {"exact": exact, "number": number, "math": math, "ifeval": ifeval}
_Reader = Callable[[str], list[Prompt]]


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
    tool_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Options for python, browser or mcp: {"python": {"timeout": 5}}."""
    tool_format: str = "json"
    """The form of call that the model is shown: json or xml."""
    max_turns: int = 8
    """The most replies in an episode."""


def make_task(config: TaskConfig | str, **options: Any) -> Task:
    """The task that `config` names. `options` are added to its `task_options`."""
    config = TaskConfig(task=config) if isinstance(config, str) else config
    options = {**config.task_options, **options}
    parts = _named(config, options)
    reward = _reward(config, parts)
    train, held_out = _split(parts, config)
    names = ("system_prompt", "rethink", "rethink_below", "rethink_prompt", "max_turns")
    task = Task(train, held_out, reward, parts.env, **{name: getattr(config, name) for name in names})
    _check_built_in(reward, [*train, *held_out])
    if unknown := set(config.tool_options) - {name.partition(":")[0] for name in config.tools}:
        raise ValueError(f"Found tool_options for {sorted(unknown)}, but the tools are {list(config.tools)}.")
    if config.tools:  # last, as nothing would stop their servers if a check above failed
        task.tools = Toolbox([_tool(name, config.tool_options) for name in config.tools], config.tool_format)
    return task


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
    test: str | None = None
    """The source of a published test split."""
    read: _Reader | None = None
    """How to read further prompts, if this task changes them."""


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
        "ifeval": lambda source="hub:google/IFEval": (read(source), ifeval),
    }
    if name not in makers:
        nearest = ", ".join(difflib.get_close_matches(name, makers, n=len(makers), cutoff=0))
        raise ValueError(f"Found the task {name!r}, but need {nearest}, a file, hub:NAME or env:NAME.")
    made = _with_options(makers[name], options, f"The task {name}")()
    return made if isinstance(made, _Parts) else _Parts(*made)


def _with_options(function: Callable[..., Any], options: Mapping[str, Any], what: str) -> Callable[..., Any]:
    known = inspect.signature(function).parameters
    unknown = [option for option in options if option not in known]
    if unknown and not any(each.kind == each.VAR_KEYWORD for each in known.values()):
        raise ValueError(f"{what} has no option {unknown[0]!r}. It takes {', '.join(known)}.")
    return partial(function, **options)


def _gsm8k(read: _Reader, source: str = _GSM8K, request: str = _GSM8K_REQUEST) -> _Parts:
    def asked(prompt: Prompt) -> Prompt:
        solution = re.sub(r"<<[^<>]*>>", "", str(prompt.data.get("answer", "")))  # notes for a calculator
        messages = [*prompt.messages[:-1], {"role": "user", "content": prompt.text + request}]
        return replace(prompt, messages=messages, data={"solution": solution, **prompt.data})

    def read_asked(source: str) -> list[Prompt]:
        return [asked(prompt) for prompt in read(source)]

    return _Parts(
        read_asked(source), math, test=f"{source}@test" if source == _GSM8K else None, read=read_asked
    )


def _env(name: str, /, seeds: int = 10_000, **arguments: Any) -> _Parts:
    target = name.removeprefix("env:")
    make = load_function(target) if ":" in target else partial(require("gymnasium").make, target)
    prompts = [Prompt([], {"seed": seed, "group": seed}, f"{name}, seed {seed}") for seed in range(seeds)]
    return _Parts(prompts, env=partial(make, **arguments))


def _reward(config: TaskConfig, parts: _Parts) -> Callable[..., Any] | None:
    name, options, reward = config.reward, config.reward_options, parts.reward
    choices = f"file.py:function, model:FOLDER or one of {', '.join(_REWARDS)}"
    if name is not None:
        if name.startswith("model:"):
            return _with_options(RewardModel, options, "A reward model")(name.removeprefix("model:"))
        if name not in _REWARDS and ":" not in name:
            raise ValueError(f"Found the reward {name!r}, but need {choices}.")
        reward = _REWARDS.get(name) or load_function(name)
    if reward is None and parts.env is None:
        raise ValueError(f"{config.task} needs a reward: {choices}.")
    return reward and _with_options(reward, options, "The reward function")


def _tool(name: str, options: Mapping[str, Mapping[str, Any]]) -> Any:
    kind, _, rest = name.partition(":")
    sources: dict[str, tuple[Callable[..., Any], list[Any]]] = {
        "python": (Python, []),
        "browser": (Browser, [rest.split(",")]),
        "mcp": (MCP, [rest]),
    }
    if kind in sources:
        source, arguments = sources[kind]
        return _with_options(source, options.get(kind, {}), f"The tool {kind}")(*arguments)
    if not rest:
        raise ValueError(
            f"Found the tool {name!r}, but need python, browser:HOST, mcp:SERVER or file.py:function."
        )
    return load_function(name)


def _split(parts: _Parts, config: TaskConfig) -> tuple[list[Prompt], list[Prompt]]:
    def key(prompt: Prompt) -> str:
        return repr(prompt.data.get("group", prompt.messages))

    if config.held_out < 0:
        raise ValueError(f"Found held_out={config.held_out}, but it cannot be negative.")
    if (source := config.held_out_file or parts.test) is None:
        return hold_out(parts.prompts, min(config.held_out, len(parts.prompts) // 5), key=key)
    test = parts.read(source) if parts.read else read_prompts(source, config.columns)
    seen = {repr(prompt.messages) for prompt in test}
    train = [prompt for prompt in parts.prompts if repr(prompt.messages) not in seen]
    return train, test if config.held_out_file else test[: config.held_out]


def _check_built_in(bound: Any, prompts: list[Prompt]) -> None:
    """Finds now what would otherwise leave episodes without a reward later: a bad row, a missing package."""
    reward = getattr(bound, "func", None)
    if reward is number:
        bound("", 0)
    if reward is math:
        verifier()
    if reward is ifeval:
        detectors()
    for prompt in prompts:
        with located(prompt.origin):
            if reward is number:
                as_number(prompt.data["answer"])
            if reward is ifeval:
                instructions(prompt.data["instruction_id_list"], prompt.data["kwargs"])
