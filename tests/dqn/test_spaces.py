"""Every space and wrapper order works or raises a specific error, and no unvalidated value reaches a kernel."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv, sample_batch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_accelq import FastDQN, NesPAQL

pytestmark = [pytest.mark.bounds, pytest.mark.filterwarnings("ignore:Treating image space")]


def sample_box(rng):
    shape = tuple(rng.integers(1, 9, rng.integers(0, 5)).tolist())
    dtype = rng.choice(["float32", "float64", "float16", "uint8", "int64", "int8", "bool"])
    return spaces.Box(0, {"uint8": 255, "bool": 1}.get(dtype, 7), shape, np.dtype(dtype))


def sample_space(rng, nested=False):
    space_index = rng.integers(7 if nested else 9)
    if space_index >= 7:
        return spaces.Dict({key: sample_space(rng, True) for key in "zab"[: rng.integers(1, 4)]})
    return [
        spaces.Discrete(rng.integers(1, 9), start=rng.integers(-2, 3)),
        spaces.MultiDiscrete(rng.integers(1, 5, 3), start=rng.integers(-2, 3, 3)),
        spaces.MultiBinary(rng.integers(1, 5, rng.integers(1, 3)).tolist()),
        *(sample_box(rng) for _ in range(4)),
    ][space_index]


def flatten_observations(observations):
    parts = observations.values() if isinstance(observations, dict) else [observations]
    return np.concatenate([np.reshape(part, (len(part), -1)).astype(float) for part in parts], 1)


def train_and_compare(env, **settings):
    """Assert that replayed observations equal the collected ones, and that `predict` matches the torch network."""

    def record_observation(*_):
        observed.append(flatten_observations(model._last_obs))
        return True

    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    model, observed = NesPAQL(policy, env, learning_starts=10, target_update_interval=16, seed=0, **settings), []
    batch = sample_batch(model.learn(48, record_observation), 60)
    assert model._n_updates
    np.testing.assert_allclose(
        flatten_observations(batch.observations), np.concatenate(observed)[batch.slots], atol=1e-5
    )
    greedy = model.predict(model._last_obs, deterministic=True)[0] - model.action_space.start
    q = model.q_net(model.policy.obs_to_tensor(model._last_obs)[0]).detach()
    th.testing.assert_close(q[np.arange(len(q)), greedy], q.max(1).values)
    return model, batch


@pytest.mark.parametrize("seed", range(40))
def test_random_space_trains(seed):
    rng = np.random.default_rng(seed)
    space, actions = sample_space(rng), spaces.Discrete(rng.integers(1, 40), start=rng.integers(-3, 3))
    env = make_vec_env(lambda: NoiseEnv(space, actions), int(rng.integers(1, 4)))
    train_and_compare(env, n_steps=rng.integers(1, 4), batch_size=rng.integers(1, 70), optimize_memory_usage=seed % 2)


class RewardOffsetWrapper(VecEnvWrapper):
    """A custom wrapper that changes rewards."""

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        return obs, rewards + 100, dones, infos


def create_frozen_normalizer(env, norm_obs):
    env = VecNormalize(env, training=False, norm_obs=norm_obs, clip_obs=1e3, clip_reward=1e3)
    env.ret_rms.var = np.array(4.0)
    for moments in (env.obs_rms.values() if isinstance(env.obs_rms, dict) else [env.obs_rms]) if norm_obs else ():
        moments.mean, moments.var = moments.mean + 0.5, moments.var * 9
    return env


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.subsample(2)
def test_random_wrapper_order_replays_observed_values(seed):
    rng = np.random.default_rng(seed)
    image, vector = spaces.Box(0, 255, (36, 37, 3), np.uint8), spaces.Box(-1, 1, (3,))
    space = [image, vector, spaces.Dict(image=image, vector=vector)][seed % 3]
    wrappers = [
        lambda env: create_frozen_normalizer(env, seed % 4 > 0),
        lambda env: VecFrameStack(env, 2),
        RewardOffsetWrapper,
        VecMonitor,
    ]
    env, order = make_vec_env(lambda: NoiseEnv(copy.deepcopy(space)), 2), rng.permutation(4)
    for index in order[(order == 0) | (rng.random(4) < 0.7)]:
        env = wrappers[index](env)
    step_results, step = [], env.step_wait
    env.step_wait = lambda: step_results.append(step()) or step_results[-1]
    _, batch = train_and_compare(env, n_steps=1)
    np.testing.assert_allclose(
        batch.rewards, np.concatenate([each[1] for each in step_results])[batch.slots], atol=1e-4
    )


@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([spaces.Discrete(2)] * 2),
        spaces.Text(3),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.Box(0, 1, (0,)),
        spaces.Dict(a=spaces.Dict(b=spaces.Discrete(2))),
        spaces.Dict(a=spaces.Text(3)),
    ],
)
def test_unsupported_space_raises(space):
    with pytest.raises(NotImplementedError, match="observation space"):
        FastDQN("MultiInputPolicy", NoiseEnv(space))


VALID_TRANSITION = {
    "obs": np.ones((1, 5)),
    "next_obs": [[1] * 5],
    "action": [2.0],
    "reward": 1,
    "done": [False],
    "infos": [{}],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("action", [action]) for action in (3, -1, 1.5, np.nan, 10**9)),
        ("action", [0, 1]),
        ("obs", np.ones((1, 4))),
        ("obs", [["a"] * 5]),
        ("next_obs", np.full((1, 5), np.inf)),
        ("reward", np.nan),
        ("done", [2]),
        ("infos", []),
    ],
)
def test_invalid_transition_raises_and_is_not_stored(name, value):
    buffer = FastDQN("MlpPolicy", NoiseEnv()).replay_buffer
    buffer.add(**VALID_TRANSITION)
    with pytest.raises(ValueError, match=name):
        buffer.add(**VALID_TRANSITION | {name: value})
    assert buffer.size() == 1


@pytest.mark.parametrize("buffer", [None, ReplayBuffer])
def test_invalid_action_in_buffer_raises(every_learner, buffer):
    model = FastDQN("MlpPolicy", NoiseEnv(), replay_buffer_class=buffer, buffer_size=20, device=every_learner).learn(20)
    model.replay_buffer.actions[:] = 3
    with pytest.raises(ValueError, match="action space"):
        model.train(1)


def test_invalid_action_from_overridden_predict_raises():
    model = FastDQN("MlpPolicy", NoiseEnv(), learning_starts=0)
    model.predict = lambda *_, **__: (np.array([7]), None)
    with pytest.raises(ValueError, match="action space"):
        model.learn(4)


def test_out_of_range_discrete_observation_is_not_stored():
    env = NoiseEnv(spaces.Discrete(4))
    env.step = lambda action: (4, 0.0, False, False, {})
    model = FastDQN("MlpPolicy", env)
    with pytest.raises(ValueError, match=r"Env 0 returned an observation outside Discrete\(4\)"):
        model.learn(4)
    assert not model.replay_buffer.size()


@pytest.mark.parametrize("observation", [0.0, np.zeros(1), np.zeros(4)])
def test_wrong_observation_shape_is_not_broadcast(observation):
    env = NoiseEnv()
    env.step = lambda action: (observation, 0.0, False, False, {})
    with pytest.raises(ValueError, match="Env 0's observation must have shape"):
        FastDQN("MlpPolicy", env).learn(4)


@pytest.mark.parametrize(
    ("space", "observation"),
    [(None, np.full(5, np.nan, np.float32)), (None, ["a"] * 5), (spaces.Discrete(4), 1.5), (spaces.Discrete(4), 4)],
)
def test_predict_rejects_invalid_observation(space, observation):
    with pytest.raises(ValueError, match="bservation"):
        FastDQN("MlpPolicy", NoiseEnv(space)).predict(observation)


@pytest.mark.parametrize("masks", [[0, 2], [0, 1, 2], [0.0, -np.inf, 0.0], [[True], [True, False]]])
def test_predict_rejects_invalid_masks(masks):
    with pytest.raises(ValueError, match="action_masks"):
        FastDQN("MlpPolicy", NoiseEnv()).predict(np.zeros(5), action_masks=masks)
