# Tuned settings. Every entry that names the algorithm and matches the env applies, later ones winning.
- algorithms: [ppo]
  envs: [CartPole-v1, native/CartPole-v1]
  settings: {rollout_steps: 64, epochs: 4, lr: 1.0e-3, lr_decay_steps: 100000, gamma: 0.98, gae_lambda: 0.9}

- algorithms: [ppo]
  envs: [Hopper-v5, Walker2d-v5, HalfCheetah-v5]
  settings: {steps: 1000000, num_envs: 8, rollout_steps: 256, lr: 5.0e-4, lr_decay_steps: 1000000, log_std: -0.5, log_every: 10000}
