"""Shows how a run is doing: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import time
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

SECONDS_BETWEEN_LINES = 5.0
SECONDS_BETWEEN_BARS = 0.2


class ProgressReport:
    def __init__(self, steps: int, total: int, *, quiet: bool) -> None:
        self._first_steps, self._total, self._quiet = steps, total, quiet
        self._steps = steps
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            disable=quiet or not self._console.is_interactive or self._console.is_jupyter,
        )
        self._task = self._bar.add_task("", total=total, completed=steps)
        self._output: Any = None
        """In a notebook, the one output that shows the bar."""
        plain = self._bar.disable and (quiet or not self._console.is_jupyter)
        self._interval = SECONDS_BETWEEN_LINES if plain else SECONDS_BETWEEN_BARS
        self._started = self._shown = time.monotonic()

    def __enter__(self) -> "ProgressReport":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, line: str) -> None:
        if not self._quiet:
            self._console.print(line)

    def due(self) -> bool:
        return time.monotonic() - self._shown >= self._interval

    def show(self, steps: int, mean_return: float | None) -> None:
        self._shown = time.monotonic()
        if self._quiet or steps == self._steps:
            return
        self._steps = steps
        speed = (steps - self._first_steps) / max(self._shown - self._started, 1e-6)
        left = timedelta(seconds=round(max(self._total - steps, 0) / speed))
        score = "-" if mean_return is None else f"{mean_return:,.2f}"
        pace = f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"
        text = f"{steps:,}/{self._total:,} steps  return {score}  {pace} steps/s  {left} left"
        if self._console.is_jupyter:
            self._show_in_notebook(text)
        elif self._bar.disable:
            self._console.print(text)
        else:
            self._bar.update(self._task, completed=steps, description=text, refresh=True)

    def _show_in_notebook(self, text: str) -> None:
        """Rich's own bar needs ipywidgets there, and is gone when the notebook is opened again."""
        from IPython.display import display

        bar = f'<progress value="{self._steps}" max="{self._total}"></progress>'
        data = {"text/plain": text, "text/html": f'{bar} <code style="white-space: pre">{text}</code>'}
        if self._output is None:
            self._output = display(data, raw=True, display_id=True)
        else:
            self._output.update(data, raw=True)
