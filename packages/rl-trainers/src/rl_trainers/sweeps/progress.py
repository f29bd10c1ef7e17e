"""One display for all the runs of a sweep, on standard error: bars on a terminal, and lines elsewhere."""

import time
from collections.abc import Sequence
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from .job import Job

SECONDS_BETWEEN_LINES = 30.0
_MOST_BARS = 16


class SweepProgress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._started = self._shown = time.monotonic()

    def __enter__(self) -> "SweepProgress":
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_interactive:
            self._live.stop()

    def say(self, line: str) -> None:
        self._console.print(line)

    def show(self, heading: str, running: Sequence[Job]) -> None:
        now = time.monotonic()
        heading += f", after {timedelta(seconds=round(now - self._started))}"
        if self._console.is_interactive:
            bars = Table.grid(padding=(0, 2))
            for job in running[:_MOST_BARS]:
                steps = job.steps_logged()
                bar = ProgressBar(max(job.total, 1), steps, width=24)
                bars.add_row(Text(job.name), bar, f"{steps:,}/{job.total:,} steps")
            self._live.update(Group(Text(heading), bars), refresh=True)
        elif running and now - self._shown >= SECONDS_BETWEEN_LINES:
            self._shown = now
            share = sum(job.steps_logged() for job in running) / max(sum(job.total for job in running), 1)
            self.say(f"{heading}. The {len(running)} under way are {share:.0%} through.")
