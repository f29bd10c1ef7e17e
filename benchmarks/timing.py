"""Times contenders in turn within one run, so that the machine's drift falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def compare(
    title: str, contenders: Mapping[str, Callable[[], object]], *, seconds: float = 0.2, rounds: int = 7
) -> dict[str, float]:
    """Prints and returns each contender's median seconds per call. Ratios are to the first contender."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for work in contenders.values():
        work()
    for _ in range(rounds):
        for name, work in contenders.items():
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                work()
                calls += 1
            samples[name].append(elapsed / calls)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    first = next(iter(medians.values()))
    print(title)
    for name, times in samples.items():
        spread = f"({min(times) * 1e6:,.1f} to {max(times) * 1e6:,.1f})"
        print(f"  {name:<36}{medians[name] * 1e6:>12,.1f} µs {spread:<28}{medians[name] / first:>7.2f}x")
    return medians
