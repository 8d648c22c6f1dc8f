# The momentum paper's Atari setting, for `--algo nespaql -conf paper_atari.yml` (or hbpaql): the paper's update rule
# with prioritized replay, without Double DQN or dueling. With target_update_interval set, beta1 defaults to 0.2. Values
# that the paper omits are the zoo's for DQN, with a warm-up short enough for 0.6M steps.
atari: &atari
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 2_000_000
  tau: 0.9
  beta2: 0.2
  safeguard: false
  prioritized_replay: true
  auto_scale: false
  double_q: false
  n_steps: 1
  gamma: 0.99
  advantage_learning: 0.0
  policy_kwargs: dict(dueling=False, layer_norm=False)
  buffer_size: 100_000
  learning_rate: 1.0e-4
  warmup_updates: 0
  batch_size: 32
  learning_starts: 10_000
  train_freq: 4
  gradient_steps: 1
  target_update_interval: 1000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01

PongNoFrameskip-v4:
  <<: *atari
  n_timesteps: 600_000
