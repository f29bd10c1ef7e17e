"""The names that Stable-Baselines3, its RL Zoo and CleanRL give to settings.

A name that means exactly one of ours is understood. For any other, the error says what to give instead.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ..errors import RunError

SAME: dict[str, tuple[str, ...]] = {
    "total_timesteps": ("steps",),
    "n_timesteps": ("steps",),
    "env_id": ("env",),
    "env_kwargs": ("env_options",),
    "n_envs": ("num_envs",),
    "n_steps": ("n_step", "rollout_steps"),
    "num_steps": ("rollout_steps",),
    "learning_rate": ("lr",),
    "q_lr": ("critic_lr",),
    "batch_size": ("minibatch_size",),
    "n_epochs": ("epochs",),
    "update_epochs": ("epochs",),
    "clip_range": ("clip",),
    "clip_coef": ("clip",),
    "clip_range_vf": ("value_clip",),
    "ent_coef": ("entropy_coef", "learn_alpha"),
    "autotune": ("learn_alpha",),
    "vf_coef": ("value_coef",),
    "use_sde": ("sde",),
    "sde_sample_freq": ("sde_every",),
    "learning_starts": ("warmup_steps",),
    "policy_frequency": ("policy_delay",),
    "target_policy_noise": ("target_noise",),
    "policy_noise": ("target_noise",),
    "target_noise_clip": ("noise_clip",),
    "exploration_noise": ("noise_scale",),
    "noise_std": ("noise_scale",),
    "exploration_initial_eps": ("epsilon_start",),
    "start_e": ("epsilon_start",),
    "exploration_final_eps": ("epsilon_end",),
    "end_e": ("epsilon_end",),
    "n_atoms": ("atoms",),
    "n_quantiles": ("quantiles",),
    "n_critics": ("critics",),
    "top_quantiles_to_drop_per_net": ("dropped",),
    "net_arch": ("hidden",),
    "share_features_extractor": ("shared_trunk",),
    "lstm_hidden_size": ("memory_size",),
    "n_lstm_layers": ("memory_layers",),
    "norm_obs": ("normalize_observations",),
    "norm_reward": ("normalize_rewards",),
    "n_eval_episodes": ("eval_episodes",),
    "reward_threshold": ("target_return",),
}
"""For each of their names, ours. Of several, the first that the algorithm has."""

_UPDATES = "updates_per_step, the gradient steps for each step of one env"
_TARGETS = "target_interval, which counts gradient steps, and tau (1 for a copy)"
INSTEAD: dict[str, str] = {
    "policy": "nothing: the networks follow from the env's spaces. For an LSTM, give memory: lstm",
    "policy_kwargs": "each as a setting: hidden for net_arch, activation, log_std, encoder or optimizer",
    "activation_fn": "activation, by name: relu, tanh, elu, ...",
    "features_extractor_class": "encoder, as module:factory",
    "features_extractor_kwargs": "encoder_options",
    "log_std_init": "log_std, which is in half-ranges of the action",
    "optimizer_class": "optimizer, by name: adam, adamw, rmsprop, ...",
    "optimizer_kwargs": "optimizer_options",
    "use_rms_prop": "optimizer: rmsprop",
    "rms_prop_eps": "optimizer: rmsprop, and optimizer_options: {eps: ...}",
    "policy_lr": "lr, and critic_lr if the critics' differs",
    "anneal_lr": "lr_decay_steps, equal to steps, and lr_floor: 0",
    "num_minibatches": "minibatch_size, which is num_envs * rollout_steps / num_minibatches",
    "clip_vloss": "value_clip, how far a value may move",
    "train_freq": f"{_UPDATES}: gradient_steps / (train_freq * n_envs)",
    "gradient_steps": f"{_UPDATES}: gradient_steps / (train_freq * n_envs)",
    "train_frequency": f"{_UPDATES}: 1 / train_frequency",
    "target_update_interval": _TARGETS,
    "target_network_frequency": _TARGETS,
    "exploration_fraction": "epsilon_steps, which is exploration_fraction * steps",
    "action_noise": "noise (gaussian or ornstein-uhlenbeck) and noise_scale",
    "noise_type": "noise: gaussian or ornstein-uhlenbeck",
    "replay_buffer_class": "hindsight: 0.8 for HerReplayBuffer",
    "replay_buffer_kwargs": "hindsight, which is n_sampled_goal / (n_sampled_goal + 1)",
    "n_sampled_goal": "hindsight, which is n_sampled_goal / (n_sampled_goal + 1)",
    "optimize_memory_usage": "nothing: each image is stored once anyway",
    "normalize": "normalize_observations and normalize_rewards",
    "normalize_advantage": "nothing: PPO always standardises advantages",
    "norm_adv": "nothing: PPO always standardises advantages",
    "clip_reward": "reward_clip, which applies before any normalisation",
    "env_wrapper": "wrappers, or preprocess: atari",
    "frame_stack": "transforms, or preprocess: atari",
    "eval_freq": "eval_every, which counts the steps of all envs together",
    "max_no_improvement_evals": "patience, which is one more",
    "save_freq": "checkpoint_seconds and keep_checkpoints",
    "save_model": "nothing: every run saves checkpoints",
    "log_interval": "log_every, which counts steps",
    "tensorboard_log": "loggers: [tensorboard]",
    "wandb_project_name": "loggers: [wandb], and logger_options: {wandb: {project: ...}}",
    "wandb_entity": "loggers: [wandb], and logger_options: {wandb: {entity: ...}}",
    "capture_video": "eval_video, with eval_every",
    "exp_name": "out, the run's folder",
    "tb_log_name": "out, the run's folder",
    "cuda": "device: cuda",
    "torch_deterministic": "nothing: on a CPU the same seed always gives the same run",
    "callback": "callbacks=[...] to train or run, from Python",
    "verbose": "quiet=True to train or run, to hide the progress",
    "progress_bar": "quiet=True to train or run, to hide the progress",
}
"""For each of their names that has another unit or no counterpart, what to give."""


def our_name(name: str, ours: Collection[str]) -> str | None:
    """The setting among `ours` that `name` stands for, if there is one."""
    return next((each for each in (name, *SAME.get(name, ())) if each in ours), None)


def translated(settings: Mapping[str, Any], ours: Collection[str], origin: str = "") -> dict[str, Any]:
    """`settings` under the names in `ours`. What is in neither table stays as it is."""
    result: dict[str, Any] = {}
    given_as: dict[str, str] = {}
    for name, value in settings.items():
        for target, meant in _meaning(name, value, ours, origin).items():
            if target in result:
                raise RunError(f"{given_as[target]} and {name}{origin} both set {target}. Give one.")
            result[target], given_as[target] = meant, name
    return result


def _meaning(name: str, value: Any, ours: Collection[str], origin: str) -> dict[str, Any]:
    target = our_name(name, ours)
    if target is None:
        if name in INSTEAD:
            raise RunError(f"{name}{origin} is another library's setting. Here, give {INSTEAD[name]}.")
        if name in SAME:
            raise RunError(f"{name}{origin} is called {SAME[name][-1]} here, which this algorithm lacks.")
        return {name: value}
    if (name, target) == ("ent_coef", "learn_alpha"):
        # A number stays as it is. "auto" is learned from 1, and "auto_0.1" from 0.1.
        learned = str(value).startswith("auto")
        return {"learn_alpha": learned, "alpha": (value.partition("_")[2] or 1.0) if learned else value}
    if name == "net_arch" and isinstance(value, Mapping):
        if not value or any(widths != value.get("pi") for widths in value.values()):
            raise RunError(
                f"net_arch{origin} differs for actor and critic. Here, hidden is one list for both."
            )
        return {"hidden": value["pi"]}
    return {target: None if (name, value) == ("target_entropy", "auto") else value}
