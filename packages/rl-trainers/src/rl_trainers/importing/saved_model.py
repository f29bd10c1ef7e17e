"""Reads the zip file of a Stable-Baselines3 model. What it holds as pickles is never loaded.

Beside each pickle, its `data` has the object's attributes as text, which says enough.
"""

import ast
import base64
import io
import json
import pickle
import pickletools
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import RunError

_LARGEST_FILE = 2**32
_PLAIN: tuple[str, ...] = (
    "n_envs",
    "n_steps",
    "gamma",
    "gae_lambda",
    "ent_coef",
    "vf_coef",
    "max_grad_norm",
    "batch_size",
)
_PLAIN += ("n_epochs", "target_kl", "normalize_advantage", "use_sde", "sde_sample_freq", "buffer_size", "tau")
_OF_REPLAY = ("learning_starts", "gradient_steps", "target_update_interval", "target_entropy", "policy_delay")
_OF_EXPLORATION = (
    "target_noise_clip",
    "target_policy_noise",
    "exploration_fraction",
    "exploration_final_eps",
)
_NUMBER = r"\d+\.?\d*(?:e[+-]?\d+)?"


class SavedModel:
    def __init__(self, path: Path) -> None:
        self.path = path if path.exists() else path.with_name(f"{path.name}.zip")
        if not self.path.is_file():
            raise RunError(f"There is no file {path}.")
        try:
            with zipfile.ZipFile(self.path) as archive:
                if any(each.file_size > _LARGEST_FILE for each in archive.infolist()):
                    raise RunError(f"{path} holds a file of over 4 GiB, the limit for a model.")
                self.data: dict[str, Any] = dict(json.loads(archive.read("data")))
                self.weights: dict[str, Tensor] = dict(_tensors(archive, "policy.pth"))
                has_more = "pytorch_variables.pth" in archive.namelist()
                self.variables = dict(_tensors(archive, "pytorch_variables.pth") or {}) if has_more else {}
            self.options = {
                name: _readable(each) for name, each in self.data["policy_kwargs"].items() if name[0] != ":"
            }
            self.algorithm = self._algorithm()
        except pickle.UnpicklingError:
            raise RunError(f"The weights in {path} hold more than tensors, so they are not loaded.") from None
        except (
            zipfile.BadZipFile,
            zlib.error,
            LookupError,
            ValueError,
            TypeError,
            RuntimeError,
            EOFError,
        ) as error:
            raise RunError(f"{path} is no model that Stable-Baselines3 saved: {error}") from None

    def _algorithm(self) -> str:
        """The file does not name it. A policy class of the user's own may compute anything."""
        module = self.data["policy_class"].get("__module__", "")
        package, _, rest = module.partition(".")
        family = rest.partition(".")[0]
        if package != "stable_baselines3" or family not in ("common", "dqn", "sac", "td3"):
            raise RunError(
                f"{self.path} has a policy from {module}, but only PPO, A2C, DQN, SAC and TD3 are read."
            )
        return family if family != "common" else "ppo" if "clip_range" in self.data else "a2c"

    @property
    def was_normalized(self) -> bool:
        """As far as the file shows it: DQN, SAC and TD3 keep this entry in any case."""
        return self.algorithm in ("ppo", "a2c") and self.data.get("_last_original_obs") is not None

    @property
    def total_steps(self) -> int:
        return int(self.data.get("_total_timesteps") or 100_000)

    def space(self, role: str) -> dict[str, Any]:
        """The attributes of its observation or action space, most as text."""
        return self.data.get(f"{role}_space", {})

    def entry_names(self) -> list[str]:
        """Those of a Dict observation, in the order in which its networks join them."""
        return re.findall(r"[{(\s]'([^']+)'[:,] [A-Z]", self.space("observation").get("spaces", ""))

    def hyperparameters(self) -> tuple[dict[str, Any], list[str]]:
        """Under their names, and remarks on those that could not be read."""
        data, remarks = self.data, []
        names = (*_PLAIN, *_OF_REPLAY, *_OF_EXPLORATION)
        found = {name: data[name] for name in names if data.get(name) is not None}
        # `network_settings` reads from the weights what these say.
        shaping: tuple[str, ...] = (
            "net_arch",
            "features_extractor_class",
            "features_extractor_kwargs",
            "normalize_images",
        )
        shaping += ("share_features_extractor", "n_critics", "full_std")
        found["policy_kwargs"] = {name: each for name, each in self.options.items() if name not in shaping}
        for name in ("learning_rate", "clip_range", "clip_range_vf"):
            if (value := _constant(data.get(name))) is not None:
                found[name] = value
            elif data.get(name) is not None:
                remarks.append(
                    f"{name} was a function, so it has Stable-Baselines3's default; set it yourself"
                )
        if "train_freq" in data:
            found["train_freq"] = _train_frequency(data["train_freq"])
        if (noise := data.get("action_noise")) and (sigma := re.search(_NUMBER, str(noise.get("_sigma")))):
            found |= {"noise_type": noise[":type:"].lower(), "noise_std": float(sigma[0])}
        if "her" in str(data.get("replay_buffer_class", {}).get("__module__")).split("."):
            found |= {
                "replay_buffer_class": "HerReplayBuffer",
                "replay_buffer_kwargs": data["replay_buffer_kwargs"],
            }
        if self.algorithm == "dqn":
            found["exploration_initial_eps"] = max(data["exploration_rate"], data["exploration_final_eps"])
        if "log_ent_coef" in self.variables:
            found["ent_coef"] = f"auto_{float(self.variables['log_ent_coef'].detach().exp())}"
        return found, remarks


def _tensors(archive: zipfile.ZipFile, name: str) -> Any:
    return torch.load(io.BytesIO(archive.read(name)), map_location="cpu", weights_only=True)


def _readable(value: Any) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(value) if isinstance(value, str) else value
    return value


def _constant(value: Any) -> float | None:
    """A number, or that of a constant schedule."""
    if not isinstance(value, dict):
        return value
    match = re.fullmatch(rf"ConstantSchedule\(val=({_NUMBER})\)", str(value.get("value_schedule")))
    return float(match[1]) if match else None


def _train_frequency(saved: Any) -> Any:
    """It exists only as a pickle, whose opcodes can be listed without running them."""
    if not isinstance(saved, dict):
        return saved
    arguments = [argument for _, argument, _ in pickletools.genops(base64.b64decode(saved[":serialized:"]))]
    # The first numbers are the protocol and the length of a frame.
    named = arguments.index("TrainFreq")
    return [
        next(each for each in arguments[named:] if isinstance(each, int)),
        "episode" if "episode" in arguments else "step",
    ]
