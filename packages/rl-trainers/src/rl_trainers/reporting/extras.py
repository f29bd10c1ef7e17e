"""Optional packages."""

from importlib.util import find_spec

from ..errors import RunError


def require(purpose: str, *packages: str) -> None:
    """Raises unless all `packages` are installed. None of them is imported."""
    if missing := [package for package in packages if find_spec(package.replace("-", "_")) is None]:
        raise RunError(f"{purpose} needs {', '.join(missing)}: pip install {' '.join(missing)}")
