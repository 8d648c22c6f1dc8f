"""Action masks from observations, VecEnv wrappers and Gymnasium's tuples."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_accelq import InfoActionMask, NesPAQL, attach_masks

SETTINGS = {"learning_starts": 40, "seed": 0}


class ObservationMaskEnv(gym.Env):
    """Has two random legal actions in each state, and rejects the others."""

    observation_space = spaces.Dict(observation=spaces.Box(0, 1, (2,)), action_mask=spaces.Box(0, 1, (4,), np.int8))
    action_space = spaces.Discrete(4)

    def sample_observation(self):
        self.mask = self.np_random.permutation(np.int8([0, 0, 1, 1]))
        return {"observation": self.np_random.random(2, np.float32), "action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        if not self.mask[action]:
            raise RuntimeError("illegal action")
        self.step_count += 1
        return self.sample_observation(), 1.0, False, self.step_count == 10, {}


class VecMaskWrapper(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()

    def action_masks(self):
        return np.stack(self.venv.get_attr("mask"))


class TupleMaskEnv(gym.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.MultiDiscrete([2, 2])
    mask = (np.int8([0, 1]), np.int8([1, 0]))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {"action_mask": self.mask}

    def step(self, action):
        assert action.tolist() == [1, 0]
        return np.zeros(1, np.float32), 0.0, False, True, {"action_mask": self.mask}


class TupleMethodEnv(TupleMaskEnv):
    def action_masks(self):
        return self.mask


def test_observation_mask_applies_to_learn_predict_and_bootstrap(tmp_path):
    model = NesPAQL("AutoPolicy", ObservationMaskEnv(), **SETTINGS).learn(100)
    buffer = model.replay_buffer
    np.testing.assert_array_equal(buffer.masks[:100], buffer.observations["action_mask"][:100])
    np.testing.assert_array_equal(buffer.next_masks[:100], buffer.next_observations["action_mask"][:100])
    model.save(tmp_path / "model")
    loaded = NesPAQL.load(tmp_path / "model")
    assert evaluate_policy(loaded, make_vec_env(ObservationMaskEnv, 2), 4, deterministic=False)[0] == 10


@pytest.mark.parametrize(
    "wrap",
    [VecNormalize, lambda env: VecFrameStack(env, 3), lambda env: VecFrameStack(VecNormalize(env), 2)],
    ids=["normalized", "stacked", "both"],
)
def test_observation_mask_survives_wrappers(wrap):
    env = wrap(make_vec_env(ObservationMaskEnv, 2))
    model = NesPAQL("AutoPolicy", env, **SETTINGS).learn(100)
    assert evaluate_policy(model, attach_masks(env), 4, deterministic=False)[0] == 10


def test_observation_mask_applies_to_fit():
    env, rows = ObservationMaskEnv(), []
    observation, _ = env.reset(seed=0)
    for _ in range(8):
        next_observation = env.step(action := env.mask.argmax())[0]
        rows.append((observation, action, 1.0, next_observation, False))
        observation = next_observation
    model = NesPAQL("AutoPolicy", env).fit(*map(list, zip(*rows, strict=True)), n_updates=1, progress_bar=False)
    np.testing.assert_array_equal(model.replay_buffer.next_masks[:8, 0], [row[3]["action_mask"] for row in rows])


def test_empty_observation_mask_allows_every_action():
    model = NesPAQL("AutoPolicy", ObservationMaskEnv(), **SETTINGS)
    model.exploration_rate = 1.0
    assert set(model.predict({"observation": np.zeros((50, 2)), "action_mask": np.zeros((50, 4))})[0]) == {0, 1, 2, 3}


def test_use_masking_false_ignores_observation_mask():
    with pytest.raises(RuntimeError, match="illegal action"):
        NesPAQL("AutoPolicy", ObservationMaskEnv(), **SETTINGS).learn(100, use_masking=False)


@pytest.mark.filterwarnings("ignore:.*Monitor")
def test_vec_env_wrapper_mask_applies_under_other_wrappers():
    inner_env = make_vec_env(lambda: gym.wrappers.FilterObservation(ObservationMaskEnv(), ["observation"]), 2)
    env = VecMonitor(VecMaskWrapper(inner_env))
    model = NesPAQL("AutoPolicy", env, **SETTINGS).learn(100)
    assert evaluate_policy(model, attach_masks(env), 4, deterministic=False)[0] == 10


@pytest.mark.parametrize("create_env", [TupleMethodEnv, lambda: InfoActionMask(TupleMaskEnv())])
def test_tuple_mask_applies(create_env):
    model = NesPAQL("AutoPolicy", make_vec_env(create_env, 2), **SETTINGS).learn(60)
    assert model.predict(np.zeros(1), action_masks=TupleMaskEnv.mask)[0].tolist() == [1, 0]
    batch_masks = np.int8([[0, 1], [1, 0]]), np.int8([[0, 1], [0, 1]])  # as Gymnasium batches a tuple
    assert model.predict(np.zeros((2, 1)), action_masks=batch_masks)[0].tolist() == [[1, 1], [0, 1]]


def test_unused_info_mask_warns():
    with pytest.warns(UserWarning, match="InfoActionMask"):
        NesPAQL("MlpPolicy", "Taxi-v4").learn(1)
