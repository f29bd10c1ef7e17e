"""Builds a task from the few strings that name it on a command line."""

import difflib
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ..awaiting import settled
from ..conversations.layouts import (
    CONVERSATION_COLUMNS,
    PROMPT_COLUMNS,
    context_in,
    has_plain_prompt,
    prompt_in,
    require_no_pictures,
    with_pictures,
)
from ..conversations.messages import text_of
from ..conversations.rows import Columns, Source, read_rows
from ..conversations.splits import hold_out
from ..errors import located, require
from ..tools import MCP, Browser, Python, Toolbox
from ..tools.toolbox import Instances
from .episode import Prompt
from .generated import arithmetic, countdown
from .ifeval import ifeval
from .math_answers import math
from .named_rewards import CHOICES, check_built_in, make_rewards
from .task import RETHINK_PROMPT, Task
from .user_code import Loader, with_options

_GSM8K = "hub:openai/gsm8k:main"
_GSM8K_REQUEST = "\n\nReason step by step, and end with a line of the form: #### NUMBER"
_Reader = Callable[[Any], list[Prompt]]


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What to train on and how replies are rewarded, for `make_task`.

    In place of a name, `task` and `held_out_file` take a `datasets.Dataset` or a list of rows, and `reward`,
    `tools` and `environment` take the functions and classes themselves.
    """

    task: Any = "arithmetic"
    """arithmetic, countdown, gsm8k, ifeval, a file of prompts, hub:OWNER/NAME, env:ID or env:file.py:make."""
    task_options: dict[str, Any] = field(default_factory=dict)
    """Options of a built-in task, or arguments of an env."""
    environment: Any = None
    """An env for the task's rows, as file.py:make or a Gymnasium id. Each reset gets its row."""
    reward: Any = None
    """Any of file.py:function, module:function, exact, number, math, ifeval, model:NAME, judge:URL."""
    reward_weights: tuple[float, ...] | None = None
    """A weight for each reward; by default all are 1."""
    reward_style: Literal["native", "trl"] = "native"
    """With trl, reward functions get the arguments that TRL gives them."""
    reward_options: dict[str, Any] = field(default_factory=dict)
    """Fixed arguments for the rewards that take them, or under a reward's name for that one alone."""
    columns: dict[str, str | None] = field(default_factory=dict)
    """The file's name for a column that it names differently, or null to ignore one: {prompt: query}."""
    held_out: int = 200
    """Prompts kept out of training to measure on; at most a fifth of all."""
    held_out_file: Any = None
    """A file or hub dataset to measure on instead."""
    system_prompt: str | None = None
    """Put before every prompt, in place of the chat template's default."""
    rethink: int = 0
    """How many more tries follow a reply whose reward is below rethink_below."""
    rethink_below: float = 1.0
    """The reward of a reply that needs no other try."""
    rethink_prompt: str = RETHINK_PROMPT
    """What the model is told after a wrong reply."""
    tools: tuple[Any, ...] = ()
    """Any of python, browser:HOST[,HOST], mcp:COMMAND, mcp:URL, file.py:function and file.py:Class."""
    tool_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Options for python, browser or mcp: {"python": {"timeout": 5}}."""
    tool_format: str = "json"
    """auto is the model's own way to list and call tools; json and xml show that form in a system prompt."""
    max_turns: int = 8
    """The most replies in an episode."""
    concurrency: int = 64
    """The most episodes whose env or tools run at one time."""


def make_task(config: TaskConfig | str, **options: Any) -> Task:
    """The task that `config` names. `options` are added to its `task_options`."""
    config, load = TaskConfig(task=config) if isinstance(config, str) else config, Loader()
    parts = _named(config, {**config.task_options, **options}, load)
    rewards = make_rewards(
        parts.reward if config.reward is None else config.reward, config.reward_options, load
    )
    given = [*config.tools, *parts.tools]
    if not (rewards or parts.env or given):
        raise ValueError(
            f"{config.task if isinstance(config.task, str) else 'The task'} needs a reward: {CHOICES}."
        )
    train, held_out = _split(parts, config)
    kinds = [each.partition(":")[0] for each in given if isinstance(each, str)]
    if unknown := set(config.tool_options) - set(kinds):
        raise ValueError(f"Found tool_options for {sorted(unknown)}, but the tools are {list(config.tools)}.")
    names = ["system_prompt", "rethink", "rethink_below", "rethink_prompt", "max_turns", "concurrency"]
    settings = {name: getattr(config, name) for name in (*names, "reward_weights", "reward_style")}
    with ExitStack() as stack:  # stops the tools' servers if a check fails
        if given:
            tools = [_tool(each, config.tool_options, load) for each in given]
            settings["tools"] = stack.enter_context(Toolbox(tools, config.tool_format))
        task = Task(
            train, held_out, rewards[0] if len(rewards) == 1 else rewards or None, parts.env, **settings
        )
        check_built_in(rewards, [*train, *held_out])
        stack.pop_all()
    return task


def read_prompts(source: Source, columns: Columns = None, *, optional: bool = False) -> list[Prompt]:
    """The prompts of a file, `hub:OWNER/NAME`, a `datasets.Dataset` or a list of rows.

    `columns` gives the source's own name for a column. A reply at the end of a prompt becomes its `solution`.
    With `optional`, a row may leave its prompt to an env, and gets a `seed` if it has none.
    """
    prompts = []
    for number, row in enumerate(read_rows(source, columns)):
        with located(row.origin):
            messages, data = [], {"seed": number, **row.data} if optional else row.data
            if not optional or row.find(*PROMPT_COLUMNS, *CONVERSATION_COLUMNS):
                messages = with_pictures(row, prompt_in(row))
            else:
                require_no_pictures(row)
            if messages and messages[-1]["role"] == "assistant":
                data = {"solution": text_of(messages.pop()), **data}
            if not optional and not any(message["role"] == "user" for message in messages):
                raise ValueError("The prompt has no user message.")
            own = vars(context_in(row))
        prompts.append(Prompt(messages, data, row.origin, plain=has_plain_prompt(row), **own))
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
    tools: tuple[Any, ...] = ()


def _named(config: TaskConfig, options: dict[str, Any], load: Loader) -> _Parts:
    name, has_env = config.task, config.environment is not None
    read = partial(read_prompts, columns=config.columns, optional=has_env)
    if isinstance(name, str) and name.startswith("env:"):
        if has_env:
            raise ValueError(f"The task {name} is an env already. With environment, the task names its rows.")
        seeds = range(options.pop("seeds", 10_000))
        prompts = [Prompt([], {"seed": seed, "group": seed}, f"{name}, seed {seed}") for seed in seeds]
        return _with_env(_Parts(prompts), name.removeprefix("env:"), options, load)
    if not isinstance(name, str) or name.startswith("hub:") or Path(name).suffix:
        if options and not has_env:
            raise ValueError(f"Found the task options {list(options)}, but a file of prompts takes none.")
        parts = _Parts(read(name), read=read)
    else:
        parts, options = _built_in(name, options, read), {}
        parts.read = parts.read or read
    return _with_env(parts, config.environment, options, load) if has_env else parts


def _built_in(name: str, options: dict[str, Any], read: _Reader) -> _Parts:
    makers: dict[str, Callable[..., Any]] = {
        "arithmetic": arithmetic,
        "countdown": countdown,
        "gsm8k": partial(_gsm8k, read),
        "ifeval": lambda source="hub:google/IFEval": (read(source), ifeval),
    }
    if name not in makers:
        nearest = ", ".join(difflib.get_close_matches(name, makers, n=len(makers), cutoff=0))
        raise ValueError(f"Found the task {name!r}, but need {nearest}, a file, hub:NAME or env:NAME.")
    made = with_options(makers[name], options, f"The task {name}")()
    return made if isinstance(made, _Parts) else _Parts(*made)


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


def _with_env(parts: _Parts, target: Any, arguments: dict[str, Any], load: Loader) -> _Parts:
    if isinstance(target, str) and ":" not in target:
        return replace(parts, env=partial(require("gymnasium").make, target, **arguments))
    make = partial(load(target) if isinstance(target, str) else target, **arguments)
    # As in TRL, the methods of an environment without `step` are the model's tools.
    if (parts.read or isinstance(make.func, type)) and not _has_step(make):
        return replace(parts, tools=(Instances(make),))
    return replace(parts, env=make)


def _has_step(make: partial[Any]) -> bool:
    if isinstance(make.func, type):
        return hasattr(make.func, "step")
    env = settled(make())
    with suppress(AttributeError):  # it has no `close`, or one that counts on a `reset` before it
        settled(env.close())
    return hasattr(env, "step")


def _tool(name: Any, options: Mapping[str, Mapping[str, Any]], load: Loader) -> Any:
    if not isinstance(name, str):
        return name
    kind, _, rest = name.partition(":")
    sources: dict[str, tuple[Callable[..., Any], list[Any]]] = {
        "python": (Python, []),
        "browser": (Browser, [rest.split(",")]),
        "mcp": (MCP, [rest]),
    }
    if kind in sources:
        source, arguments = sources[kind]
        return with_options(source, options.get(kind, {}), f"The tool {kind}")(*arguments)
    if not rest:
        raise ValueError(
            f"Found the tool {name!r}, but need python, browser:HOST, mcp:SERVER or file.py:function."
        )
    return load(name)


def _split(parts: _Parts, config: TaskConfig) -> tuple[list[Prompt], list[Prompt]]:
    def key(prompt: Prompt) -> str:
        return repr(prompt.data.get("group", _identity(prompt, config)))

    if config.held_out < 0:
        raise ValueError(f"Found held_out={config.held_out}, but it cannot be negative.")
    if (source := parts.test if config.held_out_file is None else config.held_out_file) is None:
        return hold_out(parts.prompts, min(config.held_out, len(parts.prompts) // 5), key=key)
    test = parts.read(source) if parts.read else read_prompts(source, config.columns)
    seen = {repr(_identity(prompt, config)) for prompt in test}
    train = [prompt for prompt in parts.prompts if repr(_identity(prompt, config)) not in seen]
    return train, test[: config.held_out] if config.held_out_file is None else test


def _identity(prompt: Prompt, config: TaskConfig) -> Any:
    """Rows for an env may share their prompt, and differ in what the env reads."""
    if config.environment is None:
        return prompt.messages
    columns = {name: value for name, value in prompt.data.items() if name != "seed"}
    return columns or prompt.data
