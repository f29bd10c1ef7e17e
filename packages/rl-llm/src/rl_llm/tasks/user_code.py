"""Finding the user's functions, and saying how they failed."""

import inspect
import logging
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any


class Loader:
    """Runs each file once, so that the functions which a task takes from it share its variables."""

    def __init__(self) -> None:
        self._files: dict[Path, dict[str, Any]] = {}

    def __call__(self, name: str) -> Callable[..., Any]:
        """The callable named `file.py:function` or `module:function`."""
        place, _, attribute = name.rpartition(":")
        if not place or not attribute:
            raise ValueError(f"Found {name!r}, but need file.py:function or module:function.")
        is_file, path = place.endswith(".py"), Path(place).resolve()
        # As `python file.py` and `python -m module` do, so that the user's own imports are found.
        if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
            sys.path.append(folder)
        if is_file and path not in self._files:
            self._files[path] = runpy.run_path(place)
        module = None if is_file else pkgutil.resolve_name(f"{place}:")
        names = self._files[path] if is_file else vars(module)
        if not callable(found := names.get(attribute) or getattr(module, attribute, None)):
            functions = [each for each, value in names.items() if inspect.isfunction(value)]
            raise ValueError(f"{place} has no function {attribute!r}. It has {functions}.")
        return found


def unwrapped(function: Any) -> Any:
    """The function under any `partial`."""
    return unwrapped(function.func) if isinstance(function, partial) else function


def name_of(function: Any) -> str:
    """What a function, or a callable object's class, is called."""
    function = unwrapped(function)
    return getattr(function, "__name__", type(function).__name__).strip("<>_")


def keywords(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters that have a name, and whether it takes any other keyword too."""
    parameters = inspect.signature(function).parameters.values()
    named = {
        each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    return named, any(each.kind == each.VAR_KEYWORD for each in parameters)


def with_options(function: Callable[..., Any], options: Mapping[str, Any], what: str) -> Callable[..., Any]:
    """`function` with these arguments fixed. `what` names it in the error for one that it does not take."""
    known, takes_all = keywords(function)
    if (unknown := [option for option in options if option not in known]) and not takes_all:
        raise ValueError(f"{what} has no option {unknown[0]!r}. It takes {', '.join(known)}.")
    return partial(function, **options)


class Failures:
    """Puts an exception in one line, and logs its traceback the first time that its place raises it."""

    def __init__(self) -> None:
        self._seen: set[Any] = set()

    def __call__(self, who: str, error: BaseException, hint: str = "") -> str:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if (place := (who, type(error), frame.filename, frame.lineno)) not in self._seen:
            self._seen.add(place)
            shown = "".join(traceback.format_exception(error))
            logging.getLogger(__name__).warning("%s raised:\n%s%s", who, shown, hint.strip())
        return f"{who} raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno}){hint}"
