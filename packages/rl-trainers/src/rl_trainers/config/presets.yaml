# Tuned settings. Every entry that names the algorithm and matches the env applies, later ones winning.
- algorithms: [ppo]
  envs: [CartPole-v1, native/CartPole-v1]
  settings: {rollout_steps: 32, epochs: 8, lr: 2.0e-3, lr_decay_steps: 60000, lr_floor: 0.02, gamma: 0.995, gae_lambda: 0.9, entropy_coef: 0}

- algorithms: [ppo]
  envs: [Hopper-v5, Walker2d-v5, HalfCheetah-v5]
  settings: {steps: 1000000, num_envs: 16, rollout_steps: 128, epochs: 8, lr: 5.0e-4, lr_decay_steps: 1000000, log_std: -0.5, entropy_coef: 0, log_every: 10000}

- algorithms: [ppo]
  envs: [Walker2d-v5, HalfCheetah-v5]
  settings: {hidden: [128, 128], activation: relu, epochs: 10, lr: 4.0e-4, log_std: -1}

- algorithms: [ppo]
  envs: [HalfCheetah-v5]
  settings: {lr: 3.0e-4, gamma: 0.98, gae_lambda: 0.9}

- algorithms: [ppo]
  envs: [Ant-v5, Swimmer-v5, LunarLander-v3, MountainCar-v0, native/MountainCar-v0]
  settings: {steps: 1000000, num_envs: 16, lr_decay_steps: 1000000, entropy_coef: 0, log_every: 10000}

- algorithms: [ppo]
  envs: [Ant-v5]
  settings: {epochs: 5, lr: 3.0e-4, gamma: 0.98, gae_lambda: 0.9, log_std: -1.5}

- algorithms: [ppo]
  envs: [Swimmer-v5]
  settings: {rollout_steps: 256, lr: 6.0e-4, gamma: 0.9999, gae_lambda: 0.98}

- algorithms: [ppo]
  envs: [LunarLander-v3]
  settings: {epochs: 8, lr: 1.0e-3, gamma: 0.995}

- algorithms: [ppo]
  envs: [MountainCar-v0, native/MountainCar-v0]
  settings: {rollout_steps: 32, epochs: 8, minibatch_size: 128, lr: 1.0e-3, gae_lambda: 0.98, entropy_coef: 0.003}

- algorithms: [ppo]
  envs: [Pendulum-v1, native/Pendulum-v1]
  settings: {lr: 2.0e-3, lr_decay_steps: 100000, gamma: 0.95, entropy_coef: 0}

- algorithms: [ppo]
  envs: [MiniGrid-DoorKey-5x5-v0]
  settings: {lr_decay_steps: 100000}

- algorithms: [reinforce, impala]
  envs: [CartPole-v1, native/CartPole-v1]
  settings: {steps: 200000, lr_decay_steps: 200000, lr_floor: 0.01}

- algorithms: [dqn, c51, qr-dqn, rainbow]
  envs: [CartPole-v1, native/CartPole-v1]
  settings: {num_envs: 16, rollout_steps: 4, hidden: [64, 64], n_step: 5, updates_per_step: 0.0625, lr: 2.0e-3, tau: 0.04, dueling: true, normalize_observations: true, lr_decay_steps: 100000, epsilon_end: 0.02}

- algorithms: [dqn]
  envs: [CartPole-v1, native/CartPole-v1]
  settings: {steps: 50000, updates_per_step: 0.25, lr_decay_steps: 50000, lr_floor: 0.05}

- algorithms: [dqn]
  envs: [Acrobot-v1, native/Acrobot-v1, MountainCar-v0, native/MountainCar-v0, LunarLander-v3]
  settings: {lr: 2.0e-3, lr_decay_steps: 100000, lr_floor: 0.05}

- algorithms: [dqn]
  envs: [Acrobot-v1, native/Acrobot-v1]
  settings: {epsilon_end: 0.02}

# Random actions almost never reach the goal.
- algorithms: [dqn]
  envs: [MountainCar-v0, native/MountainCar-v0]
  settings: {steps: 120000, lr_decay_steps: 120000, schedules: {curiosity: {0: 2.0, 40000: 2.0, 70000: 0}}}

- algorithms: [dqn]
  envs: [LunarLander-v3]
  settings: {n_step: 5, lr: 1.0e-3, lr_floor: 0.1, gamma: 0.995, error: huber}

- algorithms: [sac]
  envs: [MountainCarContinuous-v0]
  settings: {steps: 50000, num_envs: 1, rollout_steps: 32, warmup_steps: 0, hidden: [64, 64], sde: true, sde_log_std: -3.67, sde_every: 32, alpha: 0.1, learn_alpha: false, gamma: 0.9999, lr: 3.0e-4, normalize_observations: false}

- algorithms: [pqn]
  envs: [CartPole-v1, native/CartPole-v1]
  settings: {lr: 1.0e-3, lr_decay_steps: 100000}

- algorithms: [pqn]
  envs: [Acrobot-v1, native/Acrobot-v1]
  settings: {steps: 200000, epsilon_steps: 50000, lr_decay_steps: 200000}

- algorithms: [sac, ddpg, td3, redq, crossq, tqc, xqc]
  envs: [Pendulum-v1, native/Pendulum-v1]
  settings: {steps: 20000, num_envs: 4, rollout_steps: 4, hidden: [64, 64], batch_size: 128, lr: 3.0e-3, gamma: 0.98, tau: 0.03, updates_per_step: 0.25}

- algorithms: [xqc]
  envs: [Pendulum-v1, native/Pendulum-v1]
  settings: {updates_per_step: 0.5, lr_decay_steps: 20000}

- algorithms: [redq]
  envs: [Pendulum-v1, native/Pendulum-v1]
  settings: {steps: 8000, updates_per_step: 1, policy_delay: 2}

# Atari: the papers' settings. Steps are the agent's, each of four frames.
- algorithms: [ppo, a2c, impala, dqn, c51, qr-dqn, rainbow]
  envs: [ALE/*]
  settings: {preprocess: atari, steps: 10000000, reward_clip: 1, hidden: [], log_every: 10000, checkpoint_seconds: 900}

- algorithms: [ppo, a2c, impala]
  envs: [ALE/*]
  settings: {normalize_rewards: false, entropy_coef: 0.01, lr: 7.0e-4, lr_decay_steps: 10000000}

- algorithms: [ppo]
  envs: [ALE/*]
  settings: {epochs: 4, clip: 0.1, lr: 2.5e-4}

- algorithms: [dqn, c51, qr-dqn, rainbow]
  envs: [ALE/*]
  settings: {buffer_size: 1000000, batch_size: 32, warmup_steps: 20000, lr: 1.0e-4, tau: 1, target_interval: 2000, priority_beta_steps: 10000000}

- algorithms: [dqn, c51, qr-dqn]
  envs: [ALE/*]
  settings: {epsilon_end: 0.01, epsilon_steps: 250000}

- algorithms: [dqn]
  envs: [ALE/*]
  settings: {error: huber, n_step: 1, dueling: false}

- algorithms: [c51, rainbow]
  envs: [ALE/*]
  settings: {v_min: -10, v_max: 10}

- algorithms: [sac, ddpg, td3, crossq, tqc]
  envs: [Hopper-v5, Walker2d-v5, HalfCheetah-v5]
  settings: {steps: 1000000, num_envs: 4, warmup_steps: 5000, lr: 7.0e-4, log_every: 4000}

- algorithms: [ippo, mappo]
  envs: [vmas/*, pettingzoo/mpe/*]
  settings: {num_envs: 64, rollout_steps: 32, lr: 1.0e-3, gamma: 0.95, log_every: 10000}

- algorithms: [iddpg, maddpg, matd3, masac, idqn, vdn, qmix]
  envs: [vmas/*, pettingzoo/mpe/*]
  settings: {num_envs: 32, hidden: [64, 64], batch_size: 128, updates_per_step: 0.0625, lr: 1.0e-3, gamma: 0.95, tau: 0.02, log_every: 3200}

- algorithms: [masac]
  envs: [vmas/*, pettingzoo/mpe/*]
  settings: {alpha: 0.01}

- algorithms: [idqn, vdn, qmix]
  envs: [probe/TwoStep]
  settings: {steps: 6000, num_envs: 16, hidden: [32], warmup_steps: 200, updates_per_step: 0.125, lr: 3.0e-3, epsilon_end: 1}

- algorithms: [alphazero]
  envs: [native/TicTacToe, native/ConnectFour]
  settings: {value_range: [-1, 1], num_envs: 256, log_every: 4096, eval_episodes: 100}

- algorithms: [bc, cql, iql, td3-bc]
  envs: [CartPole-v1, native/CartPole-v1, Pendulum-v1, native/Pendulum-v1]
  settings: {steps: 5000, hidden: [64, 64], batch_size: 128, lr: 2.0e-3, gamma: 0.98}

- algorithms: [cql, iql, td3-bc]
  envs: [CartPole-v1, native/CartPole-v1, Pendulum-v1, native/Pendulum-v1]
  settings: {tau: 0.05, num_envs: 4, updates_per_step: 0.5}

- algorithms: [cql]
  envs: [CartPole-v1, native/CartPole-v1, Pendulum-v1, native/Pendulum-v1]
  settings: {samples: 2, penalty_weight: 0.3}

- algorithms: [cql]
  envs: [CartPole-v1, native/CartPole-v1]
  settings: {steps: 3000, gamma: 0.99, tau: 0.2, penalty_weight: 0.1, lr_decay_steps: 3000}

- algorithms: [iql]
  envs: [Pendulum-v1, native/Pendulum-v1]
  settings: {steps: 4000, lr_decay_steps: 4000, lr_floor: 0.2}

- algorithms: [iql]
  envs: [CartPole-v1, native/CartPole-v1]
  settings: {steps: 3000, expectile: 0.9, lr_decay_steps: 3000, lr_floor: 0.05}

- algorithms: [td3-bc]
  envs: [Pendulum-v1, native/Pendulum-v1]
  settings: {value_weight: 100}

- algorithms: [decision-transformer, online-decision-transformer]
  envs: [CartPole-v1, native/CartPole-v1, Pendulum-v1, native/Pendulum-v1]
  settings: {steps: 3000, memory_size: 32, memory_layers: 1, sequence_length: 4, hidden: [64, 64], batch_size: 256, lr: 3.0e-3, lr_decay_steps: 3000}

# The best recorded episode began upright, and its return cannot be had from other starts.
- algorithms: [decision-transformer]
  envs: [Pendulum-v1, native/Pendulum-v1]
  settings: {desired_return: -200}

- algorithms: [gail]
  envs: [Pendulum-v1, native/Pendulum-v1]
  settings: {steps: 250000, num_envs: 32, rollout_steps: 32, epochs: 4, lr: 2.0e-3, lr_decay_steps: 250000, gamma: 0.95, gae_lambda: 0.9, entropy_coef: 0}

- algorithms: [bc, cql, iql]
  envs: [ALE/*]
  settings: {preprocess: atari, steps: 1000000, reward_clip: 1, hidden: [], batch_size: 32, lr: 1.0e-4, normalize_observations: false, log_every: 10000, checkpoint_seconds: 900}

- algorithms: [dreamer]
  envs: [Pendulum-v1, native/Pendulum-v1, native/Catch]
  settings: {num_envs: 8, hidden: [64], memory_size: 64, dreams: 128, lr: 3.0e-3}

- algorithms: [dreamer]
  envs: [Pendulum-v1, native/Pendulum-v1]
  settings: {steps: 30000, groups: 4, bins: 49, bin_limit: 8, batch_size: 192, sequence_length: 6, horizon: 10, gamma: 0.97, actor_lr: 2.0e-3, lr_decay_steps: 22000, reconstruction_coef: 5}

- algorithms: [dreamer]
  envs: [native/Catch]
  settings: {steps: 10000, warmup_steps: 400, classes: 8, bins: 25, bin_limit: 3, batch_size: 120, sequence_length: 5, horizon: 5, gamma: 0.9, actor_lr: 1.0e-3, entropy_coef: 0.01, reconstruction_coef: 3}

- algorithms: [dreamer]
  envs: [dm_control/cheetah-run]
  settings: {steps: 50000, transforms: [{Repeat: {steps: 2}}], updates_per_step: 0.2, batch_size: 256, sequence_length: 8, dreams: 128, horizon: 10, classes: 8, bins: 63, bin_limit: 7, lr: 2.0e-3, actor_lr: 1.0e-3, reconstruction_coef: 5}
