"""The registry of tools, and the answering of a model's calls."""

import ast
import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

from ..awaiting import settled
from ..conversations.calls import CALL_EXAMPLES, ToolCall, explain_calls, list_tools, parse_calls
from ..conversations.messages import Message
from ..errors import require

_HOOKS = ("reset", "get_reward", "close")


class ToolError(Exception):
    """A failure whose message is meant for the model, as it stands."""


@dataclass(frozen=True)
class Tool:
    """A `function`, plain or async, that a model may call by `name`.

    `description` is shown to the model, and `parameters` is the JSON schema of the keyword arguments.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        """The tool for a function with type hints and a docstring that has an `Args:` section."""
        schemas = require("transformers.utils.chat_template_utils", "transformers")
        try:
            schema = schemas.get_json_schema(function)["function"]
        except (schemas.DocstringParsingException, schemas.TypeHintParsingException) as error:
            raise ValueError(
                f"A tool needs type hints and a docstring with an Args: section. {error}"
            ) from error
        parameters = {**schema["parameters"], "additionalProperties": False}
        return cls(schema["name"], schema["description"], parameters, function)


def object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    """The schema of a tool that needs exactly these arguments."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


@runtime_checkable
class ToolSource(Protocol):
    """Tools with state. `open` gives one episode's, and puts their clean-up on `stack`.

    It is called for every episode, so costly things should begin on first use. A toolbox calls `start`
    once before, and `close` once after, also if `start` failed.
    """

    def start(self) -> None:
        """Starts what all episodes share."""

    def open(self, stack: ExitStack) -> Sequence[Tool]:
        """The tools of one episode."""

    def close(self) -> None:
        """Stops what `start` started."""


@dataclass(frozen=True)
class Instances:
    """Makes an object for each episode, whose public methods are tools."""

    make: Callable[[], Any]


class Toolbox:
    """Functions, `Tool`s, classes and sources of tools (`Python`, `MCP`, `Browser`), by name.

    A class is instantiated for each episode, and its public methods are tools that share that state.
    With the `format` "auto", the chat template lists the tools and the model calls them in its own form.
    With "json" or "xml" a system prompt does, and shows that form; both are understood. A reply may make
    `max_calls` calls, and each result is cut to `max_output` characters.
    """

    def __init__(
        self,
        tools: Iterable[Tool | ToolSource | Callable[..., Any]],
        format: str = "json",
        max_calls: int = 8,
        max_output: int = 4000,
    ) -> None:
        if format not in ("auto", *CALL_EXAMPLES):
            raise ValueError(f"Found the tool format {format!r}, but need auto, json or xml.")
        require("jsonschema")
        self.format, self.max_calls, self.max_output = format, max_calls, max_output
        self._entries = [_entry(each) for each in tools]
        with ExitStack() as stack:
            for entry in self._entries:
                if not isinstance(entry, Tool | Instances):
                    stack.callback(entry.close)
                    entry.start()
            session = self.session()
            self.schemas = [
                {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
                for tool in session.tools.values()
            ]
            self._kinds = [type(each) for each in session._instances]
            with suppress(AttributeError):  # the user's `close` may count on a `reset` before it
                session.close()
            self._sources = stack.pop_all()

    def instructions(self) -> str:
        """The part of a system prompt that lists the tools and shows how to call one."""
        return f"{list_tools(self.schemas)}\n\n{explain_calls('xml' if self.format == 'xml' else 'json')}"

    def session(self) -> "Session":
        """The tools of one episode, which shares no interpreter or page with another. Close it after."""
        return Session(self, self._entries)

    def close(self) -> None:
        """Stops servers and browsers."""
        self._sources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _entry(given: Any) -> Tool | ToolSource | Instances:
    if inspect.isclass(given):
        return Instances(given)
    return given if isinstance(given, Tool | ToolSource | Instances) else Tool.of(given)


class Session(ExitStack):
    """One episode's `tools` by name, opened from the `entries` of a `toolbox`. `Toolbox.session` makes it."""

    def __init__(self, toolbox: Toolbox, entries: Sequence[Tool | ToolSource | Instances]) -> None:
        super().__init__()
        self._toolbox = toolbox
        self._example = CALL_EXAMPLES.get(toolbox.format, CALL_EXAMPLES["json"])
        self._instances: list[Any] = []
        self.tools: dict[str, Tool] = {}
        with ExitStack() as undo:
            undo.push(self)
            for tool in (tool for entry in entries for tool in self._opened(entry)):
                if self.tools.setdefault(tool.name, tool) is not tool:
                    raise ValueError(f"Two tools are named {tool.name!r}.")
            undo.pop_all()

    def respond(self, reply: str | Sequence[ToolCall]) -> list[Message]:
        """A tool message for each call, in order. Whatever goes wrong is said in the message.

        `reply` is text with calls in the JSON or XML form, or the calls that `Chat.calls` found.
        """
        calls, limit = (
            parse_calls(reply)[1] if isinstance(reply, str) else list(reply),
            self._toolbox.max_calls,
        )
        if len(calls) > limit:
            calls[limit:] = [ToolCall(error=f"Only the first {limit} calls of a reply are run.")]
        return [{"role": "tool", "name": call.name, "content": self._result(call)} for call in calls]

    def _opened(self, entry: Tool | ToolSource | Instances) -> Sequence[Tool]:
        if not isinstance(entry, Instances):
            return [entry] if isinstance(entry, Tool) else entry.open(self)
        self._instances.append(instance := settled(entry.make()))
        if hasattr(instance, "close"):
            self.callback(lambda: settled(instance.close()))
        methods = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
        return [Tool.of(getattr(instance, name)) for name in methods if name[0] != "_" and name not in _HOOKS]

    def _result(self, call: ToolCall) -> str:
        try:
            value = self._run(call)
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        except ToolError as error:
            text = f"Error: {error}"
        except (Exception, SystemExit) as error:
            text = f"Error: {type(error).__name__}: {error}"
        if len(text) > (limit := self._toolbox.max_output):  # keep the end too: errors stand there
            text = f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-limit // 2 :]}"
        return text.encode(errors="replace").decode()  # tokenizers refuse lone surrogates

    def _run(self, call: ToolCall) -> Any:
        import jsonschema
        import referencing

        if call.error:
            raise ToolError(f"{call.error} Write a call like this:\n{self._example}")
        if (tool := self.tools.get(call.name)) is None:
            raise ToolError(f"There is no tool {call.name!r}. The tools are {', '.join(self.tools)}.")
        # An empty registry, or a schema's remote $ref would be fetched.
        validator = jsonschema.Draft202012Validator(tool.parameters, registry=referencing.Registry())
        arguments = call.arguments if call.typed else _typed(call.arguments, tool.parameters, validator)
        if error := jsonschema.exceptions.best_match(validator.iter_errors(arguments)):
            place = "".join(f", {each}" for each in error.absolute_path)
            raise ToolError(f"Wrong arguments for {call.name}{place}: {error.message}.")
        return settled(tool.function(**arguments))


def _typed(arguments: dict[str, str], parameters: dict[str, Any], validator: Any) -> dict[str, Any]:
    """Reads as JSON each value that the schema does not take as text."""
    typed: dict[str, Any] = dict(arguments)
    for name, schema in parameters.get("properties", {}).items():
        if name in arguments and not validator.evolve(schema=schema).is_valid(arguments[name]):
            try:
                typed[name] = json.loads(arguments[name])
            except ValueError:
                # Some templates write Python's spelling. Otherwise, validation says what was expected.
                with suppress(ValueError, SyntaxError):
                    typed[name] = ast.literal_eval(arguments[name].strip())
    return typed
