"""The statistics in the pickle of a `VecNormalize`. Loading one can run any code, so the user has to ask."""

import pickle
from pathlib import Path
from typing import Any

import torch

from ..errors import RunError
from ..networks.encoder import Encoder


class _Attributes:
    """Stands in for Stable-Baselines3's classes, so that it need not be installed."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Attributes if module.startswith("stable_baselines3") else super().find_class(module, name)


class Statistics:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                self._saved = saved = _Unpickler(file).load()
            self.options = {"norm_obs": saved.norm_obs, "norm_reward": saved.norm_reward}
        except (
            pickle.UnpicklingError,
            AttributeError,
            EOFError,
            ImportError,
            LookupError,
            TypeError,
        ) as error:
            raise RunError(f"{path} is no VecNormalize that Stable-Baselines3 saved: {error}") from None
        if saved.norm_obs and saved.clip_obs != 10:
            raise RunError(f"{path} clips observations at {saved.clip_obs}, but runs here clip them at 10.")

    @torch.no_grad()
    def copy_into(self, agent: Any) -> None:
        saved = self._saved
        if saved.norm_reward and hasattr(agent, "return_moments"):
            self._copy(saved.ret_rms, agent.return_moments)
        for encoder in (
            module for module in agent.modules() if isinstance(module, Encoder) and saved.norm_obs
        ):
            for path, part in zip(encoder._paths, encoder.parts, strict=True):
                own = saved.obs_rms.get(path[0]) if isinstance(saved.obs_rms, dict) else saved.obs_rms
                if (own is None) != (getattr(part, "moments", None) is None):
                    name = ".".join(("observation", *path))
                    raise RunError(f"{self._path} and this run differ on whether {name} is standardised.")
                if own is not None:
                    self._copy(own, part.moments)

    def _copy(self, theirs: Any, moments: Any) -> None:
        if theirs.mean.size != moments.mean.numel():
            raise RunError(
                f"{self._path} has statistics of {theirs.mean.size} numbers, not {moments.mean.numel()}."
            )
        mean, var = (torch.tensor(each).reshape(moments.shape) for each in (theirs.mean, theirs.var))
        values = {"mean": mean, "var": var, "centre": mean, "scale": (var + self._saved.epsilon).rsqrt()}
        moments.load_state_dict(values | {"count": torch.tensor(theirs.count)})
