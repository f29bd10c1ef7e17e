"""Single-agent online algorithms. A row without settings runs the env's preset, or else the defaults."""

from . import Row

ROWS = [
    *(Row(name, "CartPole-v1", 100_000, 475) for name in ("ppo", "a2c", "c51", "qr-dqn", "rainbow")),
    *(Row(name, "CartPole-v1", 200_000, 475) for name in ("reinforce", "impala")),
    *(Row(name, "Pendulum-v1", 20_000, -200) for name in ("sac", "ddpg", "td3", "crossq", "tqc")),
    Row("pqn", "CartPole-v1", 100_000, 475),
    Row("pqn", "Acrobot-v1", 200_000, -100),
    Row("xqc", "Pendulum-v1", 20_000, -200),
    Row("redq", "Pendulum-v1", 8_000, -200),
    # Defaults on envs without a preset: vector, discrete, tuple and dict observations.
    Row("ppo", "Acrobot-v1", 100_000, -100, variant="defaults"),
    Row("ppo", "FrozenLake-v1", 100_000, 0.6, variant="defaults", episodes=500),
    Row("ppo", "Blackjack-v1", 100_000, -0.1, variant="defaults", episodes=5000),
    Row("ppo", "probe/Cue", 20_000, 0.9, {"env_options": {"observation": "dict"}}, "defaults", episodes=200),
]
