"""Memory, pixels, masks, hybrid actions and hindsight, beside controls that lack the feature.

probe/Cue raises if a masked action is chosen, so a masked row that finishes never chose one.
"""

from . import Row

_REPLAY = {"num_envs": 8, "hidden": [64], "batch_size": 128, "updates_per_step": 0.125, "lr": 0.003}
_SETTINGS = {
    "ppo": {"num_envs": 16, "rollout_steps": 32, "epochs": 4, "lr": 0.003},
    "pqn": {"lr": 0.002, "epsilon_steps": 3000},
    "dqn": _REPLAY | {"epsilon_steps": 3000},
    "sac": _REPLAY | {"tau": 0.05},
}
_GOALS = {"num_envs": 8, "hidden": [128, 128], "batch_size": 128, "updates_per_step": 0.25, "lr": 0.003}
_GOALS |= {"gamma": 0.9, "tau": 0.05}


def cue(
    algorithm: str, variant: str, steps: int, options: dict, *, control: bool = False, **settings: object
) -> Row:
    settings = _SETTINGS[algorithm] | {"env_options": options} | settings
    return Row(algorithm, "probe/Cue", steps, 0.9, settings, variant, control, episodes=200)


def memory(algorithm: str, steps: int, action: str) -> list[Row]:
    options = {"delay": 4, "action": action}
    return [
        cue(algorithm, "delay 4, lstm", steps, options, memory="lstm", memory_size=32, sequence_length=8),
        cue(algorithm, "delay 4, no memory", steps, options, control=True),
    ]


ROWS = [
    *memory("ppo", 30_000, "discrete"),
    *memory("pqn", 30_000, "discrete"),
    *memory("dqn", 10_000, "discrete"),
    *memory("sac", 10_000, "continuous"),
    Row("ppo", "native/Catch", 60_000, 0.9, _SETTINGS["ppo"] | {"lr": 0.001}, "pixels", episodes=200),
    Row("dqn", "native/Catch", 8_000, 0.9, _SETTINGS["dqn"] | {"batch_size": 64}, "pixels", episodes=200),
    cue("ppo", "masked", 10_000, {"masked": True}),
    cue("pqn", "masked", 10_000, {"masked": True}),
    cue("dqn", "masked", 5_000, {"masked": True}),
    cue("ppo", "hybrid action", 20_000, {"action": "hybrid"}),
    Row("dqn", "probe/BitFlip", 20_000, -5, _GOALS | {"hindsight": 0.8}, "hindsight", episodes=200),
    Row("dqn", "probe/BitFlip", 20_000, -5, _GOALS, "no hindsight", control=True, episodes=200),
]
