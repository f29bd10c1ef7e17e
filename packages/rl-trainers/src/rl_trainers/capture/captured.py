"""A function that is recorded when first called, and from then on runs as its recording."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from . import trees
from .recording import Mode, Recording
from .tape import TOO_LARGE, Uncapturable
from .varying import active
from .watching import Watch, surroundings, tensor_state

Function = TypeVar("Function", bound=Callable[..., Any])
MOST_RECORDINGS = 16
"""That one function keeps. The oldest makes room."""
MOST_MISSES = 32
"""Calls in a row that each need a new recording."""
MOST_DIFFERENCES = 3
"""Calls in a row that should repeat a recording, and do not."""
_BRANCHES = "it branches on its data"
_IN_PARTS = (_BRANCHES, TOO_LARGE)
"""Reasons against one recording of a whole function, which leave its subroutines to be captured."""


class Capture:
    """Every call runs as a recording, the first too, so results do not depend on when it was made.

    `phase` gives whatever else in Python decides what the function does. Each recording is made inside
    `context`. The owner calls `forget` when other code has changed the `modules`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device | str = "cpu",
        *,
        modules: Iterable[nn.Module] = (),
        phase: Callable[[], Hashable] | None = None,
        context: Callable[[], AbstractContextManager] = nullcontext,
        reason: str | None = None,
    ) -> None:
        self.function, self.device, self.reason = function, torch.device(device), reason
        """`reason` says why the function runs in plain torch, if it does."""
        self.used = False
        self.reuse = False
        """Whether a call may write its results where the last one did, and return the same objects. The
        caller then promises that arguments which are the same objects as last time hold the same tensors."""
        self._given = trees.Flat(())
        self._rest: Hashable = None
        self._last_group: list[Recording] = []
        self._last_scan: tuple[Any, Any, int, Recording] | None = None
        self._watch, self._phase, self._context = Watch(modules), phase, context
        self._recordings: list[Recording] = []
        self._by_key: dict[Hashable, list[Recording]] = {}
        self._subroutines: dict[Hashable, Capture] = {}
        self._misses = self._differences = 0

    def __call__(self, *arguments: Any) -> Any:
        if (recording := self._find(arguments, "call")) is None:
            return self.function(*arguments)
        given, outputs = self._given, recording.new_outputs(self.reuse)
        recording.program.run(given.tensors, outputs)
        return recording.finish(given, outputs)

    def steps(self, *arguments: Any) -> Iterator[dict[str, Any]]:
        """For a function that yields dicts of scalars. From a CPU's recording they come as floats."""
        if (recording := self._find(arguments, "steps")) is None:
            steps = self.function(*arguments)
            yield from self._with_subroutines(steps) if self.reason in _IN_PARTS else steps
            return
        given, outputs = self._given, recording.new_outputs(self.reuse)
        for metrics, ended in recording.program.steps(given.tensors, outputs):
            if ended:
                recording.finish(given, outputs)
            if metrics is not None:
                yield metrics

    def _with_subroutines(self, steps: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Runs the function in Python, and each subroutine that it calls as a recording."""
        while True:
            active.branching = self
            try:
                metrics = next(steps, None)
            finally:
                active.branching = None
            if metrics is None:
                return
            yield metrics

    @property
    def obstacle(self) -> str | None:
        """Why the work is done in plain torch, if it is."""
        if self.reason not in _IN_PARTS or not self._subroutines:
            return self.reason
        return next(filter(None, (each.reason for each in self._subroutines.values())), None)

    def scan(self, carry: Any, steps: int) -> tuple[Any, Any]:
        """`steps` calls of `carry, step = function(carry)`. Each step's `[env]` becomes `[env, steps]`."""
        if (
            (last := self._last_scan) is not None
            and last[0] is carry
            and last[2] == steps
            and last[3].holds()
        ):
            last[3].program.scan_again()
            return carry, last[1]
        time, stacked, self._last_scan = 0, None, None
        while time < steps:
            if (recording := self._find((carry,), steps)) is None:
                carry, step = self.function(carry)
                stacked = stacked or trees.with_steps(step, steps)
                for column, value in trees.paired(stacked, step):
                    column[:, time] = value
                time += 1
                continue
            count = steps - time if recording.trusted and recording.steady and not recording.pins else 1
            carry, step = recording.finish(self._given, outputs := recording.new_outputs())
            stacked = stacked or trees.with_steps(step, steps)
            columns = [column for column, _ in trees.paired(stacked, step)]
            recording.program.scan(self._given.tensors, columns, outputs[len(columns) :], time, count)
            if (
                self.reuse
                and count == steps
                and recording.trusted
                and recording.steady
                and not recording.pins
            ):
                self._last_scan = carry, stacked, steps, recording
            time += count
        return carry, stacked

    def forget(self, reason: str | None = None) -> None:
        """Drops all recordings. With a `reason`, the function runs in plain torch from now on."""
        self.reason, self._recordings, self._by_key, self._subroutines = reason, [], {}, {}
        self._last_scan, self._last_group = None, []

    def _find(self, arguments: tuple, mode: Mode) -> Any:
        """The recording to run, or None for plain torch. Inside another recording, that sees the call."""
        if self.reason is not None or active.recorder is not None:
            return None
        try:
            return self._recording(arguments, mode)
        except Uncapturable as error:
            self.forget(str(error))
            return None

    def _recording(self, arguments: tuple, mode: Mode) -> Recording:
        """Leaves the flattened arguments in `_given`."""
        rest = mode, self._phase and self._phase(), torch.is_grad_enabled()
        if not (self.reuse and self._last_group and rest == self._rest and self._given.is_of(arguments)):
            self._given, self._rest, self.used = trees.Flat(arguments), rest, True
            self._last_group = self._by_key.get((self._given.key, rest), [])
        for recording in self._last_group:
            if recording.holds():
                if recording.trusted:
                    self._misses = 0
                    return recording
                return self._record(arguments, mode, recording)
        return self._record(arguments, mode, None)

    def _record(self, arguments: tuple, mode: Mode, earlier: Recording | None) -> Recording:
        """A recording is trusted once a second call in plain torch, on its own data, gives that tape."""
        if (misses := self._misses + 1) > MOST_MISSES:
            raise Uncapturable("its arguments' shapes, or its modules, change from call to call")
        self._misses = misses
        if active.recorder is None:
            active.capture = self
        try:
            with self._context():
                recording = Recording(self.function, arguments, mode, self._watch, self.device)
        finally:
            if active.recorder is None:
                active.capture = None
        if earlier is not None and recording.repeats(earlier):
            self._differences = 0
            # Python now refers to the tensors that this call left behind.
            if not any(memory.kind == "escaped" for memory in recording.tape.memories):
                earlier.trusted = True
                return earlier
            recording.trusted = True
        elif earlier is not None:
            self._differences += 1
            if self._differences >= MOST_DIFFERENCES:
                raise Uncapturable(
                    "it does not do the same in each call: Python or NumPy holds changing state"
                )
        with torch.inference_mode(False):  # Its own tensors must also serve outside that mode.
            recording.build(self._given.tensors if active.recorder is None else None)
        self._keep(recording, earlier)
        return recording

    def _keep(self, recording: Recording, earlier: Recording | None) -> None:
        self._by_key.setdefault((self._given.key, self._rest), []).append(recording)
        self._last_group = []
        kept = self._recordings = [each for each in (*self._recordings, recording) if each is not earlier]
        del kept[:-MOST_RECORDINGS]
        pruned = {key: [each for each in group if each in kept] for key, group in self._by_key.items()}
        self._by_key = {key: group for key, group in pruned.items() if group}

    def _call_within(self, recorder: Any, arguments: tuple) -> Any:
        """Puts a call of this function's recording on the tape of another. Its results there are zeros."""
        with recorder.pause():
            recording = self._recording(arguments, "call")
            outputs = [
                torch.zeros(v.shape, dtype=v.dtype, device=self.device) for v in recording.tape.outputs
            ]
        given, self._given = self._given, trees.Flat(())
        recorder.add_call(recording.program, given.tensors, outputs)
        recorder.guards += [guard for guard in recording.guards if guard not in recorder.guards]
        for owner, name, _, _ in recording.pins:
            recorder.pin(owner, name)
        return recording.finish(given, outputs)


def subroutine(method: Function) -> Function:
    """For a method that a captured function calls many times: it is recorded once, not once for each call."""

    @functools.wraps(method)
    def call(owner: Any, *arguments: Any) -> Any:
        recorder, key = active.recorder, (method, id(owner))
        if (outer := active.branching if recorder is None else active.capture) is None:
            return method(owner, *arguments)
        if (inner := outer._subroutines.get(key)) is None:
            inner = Capture(functools.partial(method, owner), outer.device, context=outer._context)
            outer._subroutines[key], inner._watch = inner, outer._watch
        return inner(*arguments) if recorder is None else inner._call_within(recorder, arguments)

    return cast(Function, call)


def holds(condition: Tensor) -> bool:
    """For a branch on data. The steps around it then stay in Python, and their subroutines are captured."""
    if active.recorder is not None:
        active.recorder.refuse(_BRANCHES)
    return bool(condition)


class Captured:
    """A step function of your own, run as a recording of its torch operations.

    The function takes and returns tensors and plain values, also in tuples, lists, dicts and TensorDicts. It
    may run modules, draw random numbers, call `backward` and step optimizers. Its results carry no gradient.
    On a CPU the recording runs on the executor, and on a GPU as a CUDA graph. What cannot be recorded, such
    as `.item()`, makes the function run in plain torch, with a warning.

    Python in the function runs only while it is recorded, so keep counters, printing and learning-rate
    schedulers outside it. A change to a module that it runs, or to a variable that it names, is noticed and
    recorded anew.

    Args:
        function: The step to speed up.
        device: Where its tensors live.
    """

    def __init__(self, function: Callable[..., Any], *, device: torch.device | str = "cpu") -> None:
        kind = torch.device(device).type
        self._function = function
        self._capture = Capture(
            lambda arguments, options: function(*arguments, **options),
            device,
            phase=lambda: torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        )
        self._tensors: list[Tensor | None] = []
        self._state: list[Any] = []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """What the function returns for these arguments."""
        capture = self._capture
        if capture.reason is not None or active.recorder is not None:
            return capture.function(arguments, options)
        if capture._recordings and self._present_state() != self._state:
            capture.forget()
        result = capture(arguments, options)
        if capture.reason is not None:
            warnings.warn(f"This function runs in plain torch: {capture.reason}.", stacklevel=2)
        if capture._misses:  # It has just recorded, and so the function's Python has run.
            memories = [memory for each in capture._recordings for memory in each.tape.memories]
            self._tensors = [memory.tensor for memory in memories if memory.kind == "lasting"]
            self._state = self._present_state()
        return result

    def _present_state(self) -> list[Any]:
        return [self._capture._watch.state(), surroundings(self._function), *map(tensor_state, self._tensors)]

    @property
    def reason(self) -> str | None:
        """Why the function runs in plain torch, or None if it does not."""
        return self._capture.reason
