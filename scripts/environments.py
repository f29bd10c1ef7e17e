"""Clean virtual environments, filled by plain pip."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path


class Environment:
    """An environment in `folder`, where its programs also run. It is empty, or holds what `like` holds."""

    def __init__(self, folder: Path, like: "Environment | None" = None) -> None:
        self.folder, prefix = folder, folder / "venv"
        venv.create(prefix, symlinks=os.name != "nt")
        paths = sysconfig.get_paths("venv", vars={"base": str(prefix), "platbase": str(prefix)})
        self._site, self._scripts = Path(paths["purelib"]), paths["scripts"]
        if like:
            # Hard links save installing torch again. pip replaces files, so it never writes through one.
            shutil.copytree(like._site, self._site, copy_function=os.link, dirs_exist_ok=True)

    def install(self, *arguments: str | Path) -> None:
        pip = [sys.executable, "-m", "pip", "--python", self._find("python")]
        self._run(*pip, "install", "--quiet", "--no-compile", *arguments)

    def run(self, program: str, *arguments: str | Path) -> str:
        """What one of this environment's programs prints."""
        return self._run(self._find(program), *arguments)

    def _find(self, program: str) -> str:
        if found := shutil.which(program, path=self._scripts):
            return found
        raise FileNotFoundError(f"{self._scripts} has no program named {program}.")

    def _run(self, *command: str | Path) -> str:
        # PYTHONPATH, above all, could lead back to the checkout.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        return subprocess.check_output(command, cwd=self.folder, env=variables, text=True, errors="replace")
