"""`nox` runs what CI runs. `nox --list` shows the longer sessions, which are run by name."""

import nox

nox.options.sessions = ["check"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"

PROJECT = nox.project.load_toml("pyproject.toml")


def install(session: nox.Session, *groups: str) -> None:
    """The bundle, editable so that tools see the checkout's files, and the dependency groups named."""
    session.install("-c", "constraints.txt", "-e", ".", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def check(session: nox.Session) -> None:
    """Ruff, import-linter, mypy and pytest, in one environment. Arguments go to pytest."""
    install(session, "lint", "test")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")
    session.run("mypy")
    session.run("pytest", "-n", "auto", "--dist", "loadfile", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session
def learn(session: nox.Session) -> None:
    """The learning runs of docs/results.md. Arguments go to benchmarks/learn.py."""
    install(session, "learn")
    session.run("python", "benchmarks/learn.py", *session.posargs)
