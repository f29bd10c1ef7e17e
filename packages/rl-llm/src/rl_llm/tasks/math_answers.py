"""Answer checking by math-verify, in a process of its own.

Its time limit is an alarm signal, which only a main thread can set, and a reply such as 9^9^9^9 needs one.
"""

import atexit
import sys
import threading
from functools import cache
from importlib.util import find_spec
from typing import Any

from ..tools.python import Interpreter, Python
from .answers import final_answer

_PROGRAM = """
import sys
sys.path[:] = {path!r}
from math_verify import parse, verify
expected = parse({answer!r})
print("\\n", verify(expected, parse({reply!r})) if expected else "it cannot read the row's answer")
"""
_lock = threading.Lock()


def math(completion: str, answer: Any) -> float:
    """1 if math-verify finds the reply's answer equal to the row's, as numbers, expressions or sets."""
    gold = final_answer(str(answer))
    gold = gold if gold.count("$") > 1 or "\\boxed" in gold else f"${gold.lstrip('$')}$"
    program = _PROGRAM.format(path=list(map(str, sys.path)), answer=gold, reply=final_answer(completion))
    with _lock:
        verdict = verifier().run(program).rpartition("\n")[2].strip()
    if verdict not in ("True", "False"):
        raise ValueError(f"math-verify failed: {verdict}")
    return float(verdict == "True")


@cache
def verifier() -> Interpreter:
    """The one process, which starts on first use."""
    if find_spec("math_verify") is None:
        raise ModuleNotFoundError("This needs math_verify: pip install math-verify")
    interpreter = Interpreter(Python(timeout=60, isolate=False))
    atexit.register(interpreter.close)
    return interpreter
