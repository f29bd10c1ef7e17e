"""Which instructions are needed, and where their temporary tensors lie."""

from collections import defaultdict
from collections.abc import Callable

from ..tape import Memory
from .builder import Instruction

_ALIGNMENT = 64


def needed(
    instructions: list[Instruction], memories: list[Memory], home: Callable[[int], int]
) -> list[Instruction]:
    """Leaves out those whose results nothing reads, such as priorities under uniform replay."""
    read: set[int] = set()
    kept = []
    for instruction in reversed(instructions):
        written = [home(view.memory) for view in instruction.writes]
        if instruction.needed or any(each in read or memories[each].kind != "temporary" for each in written):
            read.update(home(view.memory) for view in instruction.reads)
            kept.append(instruction)
    return kept[::-1]


def placed(
    instructions: list[Instruction], memories: list[Memory], home: Callable[[int], int]
) -> tuple[dict[int, int], int]:
    """The offset of each temporary memory in one block, and that block's size, in bytes.

    What was freed last is reused first, as it is the likeliest to be in the cache.
    """
    touched = [{home(view.memory) for view in (*each.reads, *each.writes)} for each in instructions]
    touched = [sorted(n for n in numbers if memories[n].kind == "temporary") for numbers in touched]  # type: ignore[misc]
    last_use = {number: time for time, numbers in enumerate(touched) for number in numbers}
    offsets: dict[int, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0

    def room(number: int) -> int:
        # One more line of the cache, so that tensors of equal size do not compete for its sets.
        return (memories[number].size // _ALIGNMENT + 1) * _ALIGNMENT

    for time, (instruction, numbers) in enumerate(zip(instructions, touched, strict=True)):
        ending = [number for number in numbers if last_use[number] == time and number in offsets]
        for number in numbers:
            if number in offsets:
                continue
            donors = [n for n in ending if room(n) == room(number) and _may_overwrite(instruction, n, home)]
            if donors:
                offsets[number] = offsets[donors[0]]
                ending.remove(donors[0])
            elif free[room(number)]:
                offsets[number] = free[room(number)].pop()
            else:
                offsets[number], end = end, end + room(number)
            ending += [number] * (last_use[number] == time)
        for number in ending:
            free[room(number)].append(offsets[number])
    return offsets, end


def _may_overwrite(instruction: Instruction, number: int, home: Callable[[int], int]) -> bool:
    """A formula may write each element where it read the same one."""
    if instruction.kind != "map" or not instruction.details:
        return False
    (out,) = instruction.writes
    views = [view for view in instruction.reads if home(view.memory) == number]
    layouts = {(view.offset, view.strides, view.dtype) for view in views}
    return layouts == {(out.offset, out.strides, out.dtype)}
