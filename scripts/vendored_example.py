"""Runs a README's example from a copy under `host/_vendor/`, and beside it from the installed package.

`python vendored_example.py rl_buffers README.md`, in the folder that holds `host`.
"""

import importlib
import os
import pkgutil
import sys
from pathlib import Path

from readme_example import example


def main(name: str, readme: Path) -> None:
    sys.path.append(os.getcwd())
    nested, code = f"host._vendor.{name}", example(readme)
    vendored = importlib.import_module(nested)
    for module in pkgutil.walk_packages(vendored.__path__, f"{nested}."):
        importlib.import_module(module.name)
    exec(code.replace(name, nested), {})
    assert name not in sys.modules, f"The vendored copy imported the installed {name}."

    installed = importlib.import_module(name)
    assert installed.__file__ != vendored.__file__
    exec(code, {})
    exec(code.replace(name, nested), {})

    if name == "rl_buffers":
        assert sys.modules[f"{name}._core"].Index is not sys.modules[f"{nested}._core"].Index
        for writer, reader in (vendored, installed), (installed, vendored):
            buffer = writer.ReplayBuffer(8, sampler=writer.Prioritized())
            buffer.add({"number": 7})
            buffer.save("crossing.rlb")
            loaded = reader.ReplayBuffer.load("crossing.rlb")
            assert type(loaded.sampler) is reader.Prioritized
            assert loaded.sample(1)["number"].item() == 7


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
