"""In a notebook, progress is one output that is updated in place."""

import pytest
import rich.console

from rl_trainers.core.progress import ProgressReport


def test_a_notebook_gets_one_bar(monkeypatch):
    display, shown = pytest.importorskip("IPython.display"), []

    class Output:
        def __init__(self, data, **options):
            shown.append(("new", data["text/html"]))

        def update(self, data, **options):
            shown.append(("update", data["text/html"]))

    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setattr(display, "display", Output)
    with ProgressReport(0, 100, quiet=False) as report:
        for steps in (10, 50, 100):
            report.show(steps, 1.0)
    assert [kind for kind, _ in shown] == ["new", "update", "update"]
    assert '<progress value="100" max="100">' in shown[-1][1]
