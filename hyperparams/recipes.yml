# Default hyperparameters of fastdqn, hbpaql, nespaql and cql. docs/learning.md has the resulting scores.
#
# Precedence, lowest first: the entry named by `inherits`, the entry's own keys, the section for the algorithm.
# Keys that are absent take the constructor's defaults. fastdqn's are those of DQN, so it needs its own sections.
# `-conf fastdqn.yml` applies those sections to any of the four algorithms.

default:
  policy: AutoPolicy
  n_timesteps: 100_000
  fastdqn: &tuned
    auto_scale: false
    learning_rate: lin_2e-3
    batch_size: 128
    learning_starts: 500
    train_freq: 8
    gradient_steps: 4
    tau: 0.9
    target_update_interval: 200
    n_steps: 3
    double_q: true
    prioritized_replay: true
    exploration_fraction: 0.1
    exploration_final_eps: 0.02
    policy_kwargs: dict(net_arch=[64, 64], dueling=True, layer_norm=True)

CartPole-v1:
  inherits: default
  n_timesteps: 25_000
  fastdqn:
    normalize: "dict(norm_obs=True, norm_reward=False)"
    learning_rate: lin_2.3e-3
    n_steps: 8
    target_update_interval: 240
    exploration_fraction: 0.074
    exploration_final_eps: 0.05
    policy_kwargs: dict(net_arch=[64, 64], dueling=True, layer_norm=False)

Acrobot-v1:
  inherits: default
  n_timesteps: 40_000
  fastdqn:
    learning_rate: lin_1e-3
    n_steps: 2
    gradient_steps: 8
    prioritized_replay: false
    target_update_interval: 30
    exploration_fraction: 0.05
    policy_kwargs: dict(net_arch=[128, 128], dueling=True, layer_norm=True)

MountainCar-v0:
  inherits: default
  n_timesteps: 40_000
  fastdqn:
    normalize: "dict(norm_obs=True, norm_reward=False)"
    gamma: 0.983
    n_steps: 11
    target_update_interval: 480
    exploration_fraction: 0.044
    exploration_final_eps: 0.015
    policy_kwargs: dict(net_arch=[64, 64], dueling=False, layer_norm=True)

# On LunarLander and FrozenLake, all four algorithms score higher with these values than with their defaults.
LunarLander-v3:
  inherits: default
  <<: *tuned
  n_timesteps: 50_000
  learning_rate: lin_4e-3
  batch_size: 48
  gradient_steps: 16
  advantage_learning: 0.9
  target_update_interval: 8
  exploration_fraction: 0.02
  exploration_final_eps: 0.035
  policy_kwargs: dict(net_arch=[128, 128], dueling=True, layer_norm=True)

# Transitions are stochastic, so n-step returns and prioritized replay would both amplify noise.
FrozenLake-v1:
  inherits: default
  <<: *tuned
  n_timesteps: 40_000
  n_steps: 1
  prioritized_replay: false
  exploration_fraction: 0.5
  exploration_final_eps: 0.1

Taxi-v4:
  inherits: default
  env_wrapper: sb3_accelq.InfoActionMask
  n_timesteps: 80_000
  fastdqn:
    gamma: 0.95
    n_steps: 1
    batch_size: 64
    gradient_steps: 2
    exploration_fraction: 0.5
    policy_kwargs: dict(net_arch=[32], dueling=False, layer_norm=False)

AccelQ/FiniteMDP-v0:
  inherits: default
  n_timesteps: 10_000
  fastdqn:
    n_steps: 1
    exploration_fraction: 0.8

AccelQ/ThetaTwoTheta-v0:
  inherits: AccelQ/FiniteMDP-v0

AccelQ/Star-v0:
  inherits: AccelQ/FiniteMDP-v0

MinAtar/*:
  inherits: default
  env_kwargs:
    max_episode_steps: 10_000  # the games have no time limit, and a greedy Seaquest episode may never end

MiniGrid-*:
  inherits: default
  env_wrapper: minigrid.wrappers.ImgObsWrapper  # drops the mission string, which the policies cannot encode

dm_control/*:
  inherits: default
  env_wrapper: gymnasium.wrappers.FlattenObservation

# Apart from `random_shift`, the hyperparameters are the constructors' defaults for images.
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  native_atari: true
  policy: AutoPolicy
  n_timesteps: 500_000
  n_envs: 16
  random_shift: 4
  fastdqn:
    policy: SmallCnnPolicy
    random_shift: 0
    buffer_size: 200_000
    learning_rate: lin_1e-3
    batch_size: 64
    learning_starts: 5000
    train_freq: 1
    gradient_steps: 2
    tau: 0.9
    target_update_interval: 1000
    gamma: 0.98
    n_steps: 6
    advantage_learning: 0.5
    prioritized_replay: true
    exploration_fraction: 0.04
    exploration_final_eps: 0.01
    policy_kwargs: dict(dueling=True, net_arch=[])

# Random shifts greatly slow learning on Pong.
PongNoFrameskip-v4: &pong
  inherits: atari
  n_timesteps: 300_000
  random_shift: 0
ALE/Pong-v5: *pong
Pong-v[04]: *pong
PongNoFrameskip-v0: *pong
