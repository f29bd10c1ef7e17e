"""A tiny run of every algorithm: the settings, datasets and model that the saved formats were made with."""

import runpy
import shutil
from pathlib import Path

import pytest

from rl_trainers import Trainer
from rl_trainers.config.settings import preset

FORMATS = Path(__file__).parents[4] / "tests" / "formats"
RUNS = runpy.run_path(str(FORMATS / "make_algorithms.py"))["RUNS"]
"""By the algorithm's name. Anything after a dot tells variants apart."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = shutil.copytree(FORMATS / "1", tmp_path_factory.mktemp("tiny") / "files")
    shutil.unpack_archive(folder / "algorithms.tar.xz", folder, filter="data")
    return folder


@pytest.fixture
def tiny(files, tmp_path_factory, monkeypatch):
    """Creates the run `name`, with another `algorithm` or other settings if given."""
    monkeypatch.chdir(files)

    def create(name, algorithm=None, **changes):
        ours = name.partition(".")[0]
        settings = preset(ours, RUNS[name].get("env")) | RUNS[name] | {"eager": True} | changes
        return Trainer.create(algorithm or ours, out=tmp_path_factory.mktemp("run"), **settings)

    return create
