"""Stable-Baselines3's hyperparameters as our settings, with its defaults for those that are not given."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import RunError
from .other_names import our_name, translated

_ON_POLICY: dict[str, Any] = {
    "n_envs": 1,
    "gamma": 0.99,
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
}
_ON_POLICY |= {"normalize": False, "activation_fn": "Tanh", "net_arch": [64, 64]}
_OFF_POLICY: dict[str, Any] = {
    "n_envs": 1,
    "gamma": 0.99,
    "buffer_size": 10**6,
    "learning_starts": 100,
    "batch_size": 256,
}
_OFF_POLICY |= {"tau": 0.005, "train_freq": 1, "gradient_steps": 1, "n_steps": 1}
_OFF_POLICY |= {"normalize": False, "activation_fn": "ReLU", "net_arch": [256, 256], "learning_rate": 3e-4}
_DDPG = _OFF_POLICY | {"learning_rate": 1e-3, "net_arch": [400, 300], "noise_std": 0.0}
_PPO = {"learning_rate": 3e-4, "n_steps": 2048, "batch_size": 64, "n_epochs": 10, "clip_range": 0.2}
_A2C = {"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 1.0, "use_rms_prop": True}
_DQN: dict[str, Any] = {
    "learning_rate": 1e-4,
    "batch_size": 32,
    "tau": 1.0,
    "train_freq": 4,
    "net_arch": [64, 64],
}
_DQN |= {"target_update_interval": 10_000, "max_grad_norm": 10, "exploration_fraction": 0.1}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": _ON_POLICY | _PPO | {"gae_lambda": 0.95},
    "a2c": _ON_POLICY | _A2C,
    "dqn": _OFF_POLICY | _DQN | {"exploration_initial_eps": 1.0, "exploration_final_eps": 0.05},
    "sac": _OFF_POLICY | {"ent_coef": "auto"},
    "tqc": _OFF_POLICY | {"ent_coef": "auto"},
    "ddpg": _DDPG,
    "td3": _DDPG | {"policy_delay": 2},
}
_OURS_THAT_DIFFER: dict[str, dict[str, Any]] = {"dqn": {"double": False, "dueling": False, "error": "huber"}}
_ACTIVATIONS = {"leakyrelu": "leaky_relu"} | {n: n for n in ("relu", "tanh", "elu", "gelu", "silu", "mish")}
_POLICIES = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy")
_SCHEDULED = {"learning_rate": "lr", "clip_range": "clip", "clip_range_vf": "value_clip"}
_WITHOUT_EFFECT = ("verbose", "optimize_memory_usage", "handle_timeout_termination", "copy_info_dict")


class Translation:
    """`settings` may still have the names that `other_names` knows. `lost` is what has no place."""

    def __init__(self, algorithm: str, theirs: Mapping[str, Any], steps: int) -> None:
        if algorithm not in _DEFAULTS:
            raise RunError(
                f"Stable-Baselines3's settings are known for {', '.join(_DEFAULTS)}, not {algorithm}."
            )
        self._given = {**theirs, **(theirs.get("policy_kwargs") or {})}
        self._given.pop("policy_kwargs", None)
        cnn: dict[str, Any] = (
            {"net_arch": []}
            if theirs.get("policy") == "CnnPolicy" and algorithm in ("ppo", "a2c", "dqn")
            else {}
        )
        self._left, self._steps = _DEFAULTS[algorithm] | cnn | self._given, steps
        self._on_policy = algorithm in ("ppo", "a2c")
        self.settings: dict[str, Any] = {"steps": steps, "lr_decay_steps": 0} | _OURS_THAT_DIFFER.get(
            algorithm, {}
        )
        self.lost: list[str] = []
        for name in _WITHOUT_EFFECT:
            self._left.pop(name, None)
        self._networks()
        self._rates()
        self._env()
        self._optimizer()
        if not self._on_policy:
            self._replay(algorithm)
        elif self._left.pop("normalize_advantage", algorithm == "ppo") != (algorithm == "ppo"):
            self._lose("normalize_advantage")
        self.settings |= self._left

    def _lose(self, name: str, why: str = "") -> None:
        self._left.pop(name, None)
        self.lost.append(f"{name}: {self._given.get(name)!s:.80}" + f" ({why})" * bool(why))

    def _networks(self) -> None:
        left, settings = self._left, self.settings
        policy = str(left.pop("policy", "MlpPolicy"))
        if policy not in _POLICIES:
            self._lose("policy")
        if name := _ACTIVATIONS.get(str(left.pop("activation_fn")).rpartition(".")[2].strip("'>").lower()):
            settings["activation"] = name
        else:
            self._lose("activation_fn")
        widths = left.pop("net_arch")
        if isinstance(widths, list) and widths and isinstance(widths[-1], Mapping):
            widths = {head: [*widths[:-1], *own] for head, own in widths[-1].items()}
        settings["hidden"] = widths.get("pi", []) if isinstance(widths, Mapping) else widths
        if isinstance(widths, Mapping) and any(own != settings["hidden"] for own in widths.values()):
            self._lose("net_arch", "the critic gets the actor's widths")
        if left.get("ortho_init", self._on_policy) != self._on_policy:
            self._lose("ortho_init")
        left.pop("ortho_init", None)
        sde, every = left.pop("use_sde", False), left.pop("sde_sample_freq", -1)
        if sde:
            settings |= {
                "sde": True,
                "sde_log_std": left.pop("log_std_init", 0.0 if self._on_policy else -3.0),
            }
            # Their -1 keeps the noise for a whole rollout.
            settings["sde_every"] = (
                every if every > 0 else left["n_steps"] if self._on_policy else self._period()
            )
        elif "log_std_init" in left and self._on_policy:
            settings["log_std"] = left.pop("log_std_init")
        elif "log_std_init" in left:
            del left["log_std_init"]  # Their SAC too reads it only with gSDE.

    def _rates(self) -> None:
        """RL Zoo writes a linear fall to 0 as lin_VALUE."""
        for name, ours in _SCHEDULED.items():
            if match := re.fullmatch(r"lin_([\d.e+-]+)", str(self._left.get(name))):
                self._left[name] = start = float(match[1])
                if ours == "lr":
                    self.settings |= {"lr_decay_steps": self._steps, "lr_floor": 0.0}
                else:
                    self.settings.setdefault("schedules", {})[ours] = {0: start, self._steps: start / 1000}

    def _env(self) -> None:
        left, settings = self._left, self.settings
        normalize = left.pop("normalize")
        parts = {"norm_obs": bool(normalize), "norm_reward": bool(normalize)}
        parts |= normalize if isinstance(normalize, Mapping) else {}
        settings["normalize_observations"] = parts.pop("norm_obs")
        if self._on_policy:
            settings["normalize_rewards"] = parts.pop("norm_reward")
        self.lost += [f"normalize: {name}" for name, value in parts.items() if value]
        wrappers = left.pop("env_wrapper", None) or []
        for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
            path, options = next(iter(wrapper.items())) if isinstance(wrapper, Mapping) else (wrapper, None)
            module, _, name = str(path).rpartition(".")
            if name == "AtariWrapper" and not options:
                settings |= {"preprocess": "atari", "reward_clip": 1}
                self.lost.append("AtariWrapper's end of an episode at a lost life, and its FIRE at the start")
            elif module.startswith(("stable_baselines3", "sb3_contrib", "rl_zoo3")):
                self.lost.append(f"env_wrapper: {path} (if it is installed, add {module}:{name} to wrappers)")
            else:
                name = name if module in ("gymnasium.wrappers", "gym.wrappers") else f"{module}:{name}"
                settings.setdefault("wrappers", []).append({name: options})
        frames = left.pop("frame_stack", None)
        if frames and not (settings.get("preprocess") and frames == 4):
            settings["transforms"] = [{"FrameStack": {"frames": frames}}]

    def _optimizer(self) -> None:
        left, settings = self._left, self.settings
        rms, eps = left.pop("use_rms_prop", False), left.pop("rms_prop_eps", 1e-5)
        if "optimizer_class" in left:
            name = str(left.pop("optimizer_class")).rpartition(".")[2].strip("'>").lower()
            settings["optimizer"] = name.removesuffix("tflike")
            if name.endswith("tflike"):
                self._lose("optimizer_class", "torch's own RMSprop stands in")
        elif rms:
            settings |= {"optimizer": "rmsprop", "optimizer_options": {"alpha": 0.99, "eps": eps}}
        if options := left.pop("optimizer_kwargs", None):
            settings["optimizer_options"] = options

    def _period(self) -> int:
        """Steps of each env between rounds of learning. An episode counts as one step here."""
        given = self._left["train_freq"]
        count, unit = given if isinstance(given, list | tuple) else (given, "step")
        return int(count) if unit == "step" else 1

    def _replay(self, algorithm: str) -> None:
        left, settings = self._left, self.settings
        period, envs, updates = self._period(), left["n_envs"], left.pop("gradient_steps")
        if "episode" in str(left.pop("train_freq")):
            self._lose("train_freq", "there is one gradient step after each step")
            updates = -1
        rate = 1.0 if updates < 0 else updates / (period * envs)
        settings |= {"rollout_steps": period, "updates_per_step": rate}
        # Their DQN counts that interval in the envs' steps, and the others in gradient steps.
        interval = left.pop("target_update_interval", left.get("policy_delay", 1))
        settings["target_interval"] = max(round(interval * rate), 1) if algorithm == "dqn" else interval
        if algorithm == "dqn":
            falls = left.pop("exploration_fraction") * self._steps
            settings["epsilon_steps"] = max(round(falls - left["learning_starts"]), 0)
        if "noise_type" in left:
            settings["noise"] = "ornstein-uhlenbeck" if "ornstein" in left.pop("noise_type") else "gaussian"
        if "HerReplayBuffer" in str(left.get("replay_buffer_class")):
            del left["replay_buffer_class"]
            options = dict(left.pop("replay_buffer_kwargs", None) or {})
            settings["hindsight"] = 1 - 1 / (options.get("n_sampled_goal", 4) + 1)
            if str(options.get("goal_selection_strategy", "future")).lower() != "future":
                self._lose("replay_buffer_kwargs", "goals are always those of later steps")


def translate(
    algorithm: str, theirs: Mapping[str, Any], steps: int, ours: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The settings among `ours`, and a line for each of theirs that has no counterpart."""
    try:
        found = Translation(algorithm, theirs, steps)
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise RunError(f"These are not settings that Stable-Baselines3 takes: {error}") from None
    known = {name: value for name, value in found.settings.items() if our_name(name, ours)}
    unknown = [
        f"{name}: {value!s:.80}" for name, value in found.settings.items() if name not in known and value
    ]
    return translated(known, ours), found.lost + unknown
