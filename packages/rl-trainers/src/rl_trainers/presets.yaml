# Tuned settings. Every entry that names the algorithm and matches the env applies, later ones winning.
- algorithms: [ppo]
  envs: [CartPole-v1, native/CartPole-v1]
  settings: {rollout_steps: 64, epochs: 4, lr: 1.0e-3, lr_decay_steps: 100000, gamma: 0.98, gae_lambda: 0.9}

- algorithms: [ppo]
  envs: [Hopper-v5, Walker2d-v5, HalfCheetah-v5]
  settings: {steps: 1000000, num_envs: 16, rollout_steps: 128, epochs: 8, lr: 5.0e-4, lr_decay_steps: 1000000, log_std: -0.5, log_every: 10000}

- algorithms: [dqn, c51, qr-dqn, rainbow]
  envs: [CartPole-v1, native/CartPole-v1]
  settings: {num_envs: 8, hidden: [64, 64], n_step: 5, updates_per_step: 0.125, lr_decay_steps: 100000, epsilon_end: 0.02}

- algorithms: [sac, ddpg, td3, redq, crossq, tqc]
  envs: [Pendulum-v1, native/Pendulum-v1]
  settings: {steps: 20000, num_envs: 2, hidden: [64, 64], batch_size: 128, lr: 2.0e-3, gamma: 0.98, tau: 0.02, updates_per_step: 0.5}
