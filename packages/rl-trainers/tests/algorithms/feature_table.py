"""Which algorithm takes which feature. The tests run every cell, and docs/algorithms.md shows the table.

`python packages/rl-trainers/tests/algorithms/feature_table.py` prints it.
"""

FAMILIES = {
    "on-policy": ["reinforce", "a2c", "ppo", "impala"],
    "q": ["dqn", "c51", "qr-dqn", "rainbow"],
    "q without replay": ["pqn"],
    "actor-critic": ["ddpg", "td3", "sac", "redq", "crossq", "tqc", "xqc"],
}
ENV_ALGORITHMS = [name for names in FAMILIES.values() for name in names]


def cue(**options):
    return {"env_options": {"delay": 2} | options}


FEATURES = {
    "discrete": cue(),
    "multi-discrete": cue(action="multi-discrete"),
    "multi-binary": cue(action="multi-binary"),
    "continuous": cue(action="continuous"),
    "hybrid": cue(action="hybrid"),
    "action mask": cue(masked=True),
    "dict observation": cue(observation="dict"),
    "pixels": cue(observation="pixels"),
    "lstm": cue() | {"memory": "lstm"},
    "gru": cue() | {"memory": "gru"},
    "transformer": cue() | {"memory": "transformer"},
    "curiosity": cue() | {"curiosity": 0.1},
    "prioritized": cue() | {"prioritized": True},
    "n-step": cue() | {"n_step": 3},
    "hindsight": {"env": "probe/BitFlip", "hindsight": 0.8},
}
REFUSED = {
    "on-policy": dict.fromkeys(["prioritized", "n-step", "hindsight"], "keeps no replay buffer"),
    "q": dict.fromkeys(["continuous", "hybrid"], "needs discrete actions"),
    "actor-critic": {},
}
REFUSED["q without replay"] = REFUSED["on-policy"] | REFUSED["q"]


def family(algorithm):
    return next(name for name, members in FAMILIES.items() if algorithm in members)


def replays(algorithm):
    return "prioritized" not in REFUSED[family(algorithm)]


def markdown():
    lines = ["| | " + " | ".join(ENV_ALGORITHMS) + " |", "| --- " * (len(ENV_ALGORITHMS) + 1) + "|"]
    for feature in FEATURES:
        cells = ["–" if feature in REFUSED[family(name)] else "✓" for name in ENV_ALGORITHMS]  # noqa: RUF001
        lines.append(f"| {feature} | " + " | ".join(cells) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
