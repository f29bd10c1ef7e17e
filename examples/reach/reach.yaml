env: reach.py:Reach
wrappers: [{TimeLimit: {max_episode_steps: 60}}]
critic_only: [wind]
track: {distance: last, effort: sum}
schedules: {env.difficulty: {0: 0, 2e4: 1}}
steps: 40000
eval_every: 10000
eval_episodes: 30
best_by: is_success
