"""`rl train ppo --env CartPole-v1 --steps 30000` and `rl eval`, from Python."""

import rl_trainers

trainer = rl_trainers.train("ppo", env="CartPole-v1", steps=30_000)
returns = trainer.evaluate(episodes=20)
print(f"Mean return {sum(returns) / len(returns):.1f}; the run is in {trainer.path}")
