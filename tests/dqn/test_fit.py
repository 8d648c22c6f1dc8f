"""Offline training: input formats, learned values, and continuation with `learn`."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import ALGORITHMS, LEARNERS, MIXED, NoiseEnv, fix_sampled_batch, get_parameter_vector, sample_batch
from scipy.interpolate import BSpline
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_accelq import FastDQN, NesPAQL
from sb3_accelq.dqn.offline.caution import CONSERVATIVE_MARGIN, CONSERVATIVE_WEIGHT
from sb3_accelq.envs import suite
from sb3_accelq.envs.suite.datasets import collect_dataset
from sb3_accelq.envs.suite.evaluation import evaluate_returns

COLUMN_NAMES = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")


def collect_columns(env, step_count=200):
    env.action_space.seed(0)
    obs, rows = env.reset(seed=0)[0], []
    for _ in range(step_count):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return dict(zip(COLUMN_NAMES, map(list, zip(*rows, strict=True)), strict=True))


class ActionSumEnv(NoiseEnv):
    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), self.steps == 7, False, {}


def fit_model(dataset, env=None, n_updates=30, algorithm=NesPAQL, fit_kwargs=(), **settings):
    model = algorithm("AutoPolicy", env or NoiseEnv(), seed=0, **settings)
    return model.fit(**dataset, n_updates=n_updates, progress_bar=False, **dict(fit_kwargs))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_chain_values_with_timeouts_and_terminations(algorithm):
    """Action 1 moves right, with reward 1 on termination. Action 0 stays, with reward 0, and is always truncated."""
    states, actions = np.repeat([0, 1, 2], 2), np.tile([0, 1], 3)
    terminated = (states == 2) & (actions == 1)
    dataset = dict(
        zip(
            COLUMN_NAMES,
            (states, actions, terminated * 1.0, np.minimum(states + actions, 2), terminated, actions == 0),
            strict=True,
        )
    )
    settings = {"gamma": 0.8} | ({"learning_rate": 1e-3, "target_update_interval": 200} if algorithm is FastDQN else {})
    model = fit_model(
        dataset, NoiseEnv(spaces.Discrete(3), spaces.Discrete(2)), 1500, algorithm, {"caution": 0}, **settings
    )
    expected = [[0.512, 0.64], [0.64, 0.8], [0.8, 1]]
    np.testing.assert_allclose(model.q_net(th.arange(3)).detach(), expected, atol=0.02)
    assert model._n_updates == 1500 and model.num_timesteps == 0


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("sizes", [[5], [9, 8]])
def test_conservative_gradient_matches_autograd(learner, sizes):
    env, rng = ActionSumEnv(action_space=spaces.MultiDiscrete(sizes)), np.random.default_rng(0)
    dataset, masks = collect_columns(env, 40), rng.random((40, sum(sizes))) < 0.6
    columns = np.array(dataset["actions"]) + np.cumsum([0, *sizes[:-1]])
    np.put_along_axis(masks, columns, True, 1)
    dataset |= {"action_masks": masks, "next_action_masks": np.ones_like(masks)}
    settings = {
        "gamma": 0,
        "learning_rate": 0,
        "max_grad_norm": 1e9,
        "policy_kwargs": {"dueling": True, **LEARNERS[learner]},
    }
    model = fit_model(dataset, env, 0, FastDQN, **settings)
    fix_sampled_batch(model, batch := sample_batch(model, 32))
    model.fit(**dataset, n_updates=1, caution=30, progress_bar=False)
    gradients = [parameter.grad.clone() for parameter in model.q_net.parameters()]

    scale = 0.5 * np.std(dataset["rewards"])
    weight, margin = 30 * CONSERVATIVE_WEIGHT * scale, CONSERVATIVE_MARGIN * scale
    q = model.q_net(th.tensor(batch.observations))
    loss = 0
    for row, (actions, legal) in enumerate(zip(batch.actions + np.cumsum([0, *sizes[:-1]]), batch.masks, strict=True)):
        loss += th.nn.functional.smooth_l1_loss(q[row, actions].mean(), th.tensor(batch.rewards[row])) / 32
        for action, branch in zip(actions, np.split(np.arange(sum(sizes)), sizes[:-1]), strict=True):
            others = [q[row, column] for column in branch if legal[column] and column != action]
            action_gap = q[row, action] - max(others, default=-np.inf)
            loss += weight * th.relu(margin - action_gap) / len(sizes) / 32
    for actual, expected in zip(gradients, th.autograd.grad(loss, list(model.q_net.parameters())), strict=True):
        th.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize("learner", LEARNERS)
def test_continuous_conservative_gradient_matches_autograd(learner):
    env = ActionSumEnv(action_space=spaces.Box(np.float32([0, -1]), np.float32([100, 3])))
    dataset, settings = collect_columns(env, 40), {"gamma": 0, "learning_rate": 0, "max_grad_norm": 1e9}
    dataset["rewards"] = np.linspace(-0.2, 0.2, 40)
    model = fit_model(dataset, env, 0, FastDQN, policy_kwargs=LEARNERS[learner], **settings)
    fix_sampled_batch(model, batch := sample_batch(model, 32))
    model.fit(**dataset, n_updates=1, caution=30, progress_bar=False)
    gradients = [parameter.grad.clone() for parameter in model.q_net.parameters()]

    def evaluate_basis(fractions):
        return th.tensor(BSpline.design_matrix(fractions.astype(float), np.arange(-2, 6) / 3, 2).toarray()).float()

    scale, grid = 0.5 * np.std(dataset["rewards"]), np.linspace(0, 1, 3001)
    points = model.q_net(th.tensor(batch.observations)).reshape(32, 2, 5)
    fractions = (batch.actions - env.action_space.low) / (env.action_space.high - env.action_space.low)
    logged = (points * evaluate_basis(fractions.ravel()).reshape(32, 2, 5)).sum(2)
    margins = CONSERVATIVE_MARGIN * scale * th.tensor(grid - fractions[..., None]) ** 2
    hinge = (points @ evaluate_basis(grid).T + margins).amax(2) - logged
    loss = th.nn.functional.smooth_l1_loss(logged.mean(1), th.tensor(batch.rewards))
    loss = loss + 30 * CONSERVATIVE_WEIGHT * scale * hinge.mean()
    for actual, expected in zip(gradients, th.autograd.grad(loss, list(model.q_net.parameters())), strict=True):
        th.testing.assert_close(actual, expected, rtol=2e-3, atol=5e-5)


def test_caution_avoids_unseen_actions(every_learner):
    """Without the conservative term, the initial weights decide where an unseen action has the highest Q-value."""
    dataset = collect_columns(NoiseEnv()) | {"actions": [1] * 200, "rewards": [-1.0] * 200}
    actions = [
        fit_model(dataset, n_updates=150, fit_kwargs={"caution": caution}, device=every_learner).predict(
            dataset["observations"], deterministic=True
        )[0]
        for caution in (1, 0)
    ]
    assert (actions[0] == 1).mean() > 0.97 and (actions[1] == 1).mean() < 0.8


def test_outperforms_behavior_policy_and_continues_online(tmp_path):
    task = suite.TASKS["Inventory"]
    fit_model(collect_dataset(task, 10_000, 0.3, 0), task.make(), 3000).save_checkpoint(tmp_path / "model")
    model = NesPAQL.load(tmp_path / "model", task.make())
    assert (
        task.score(evaluate_returns(task, lambda _, obs: model.predict(obs, deterministic=True)[0], 20).mean()) > 0.85
    )
    model.learn(400)
    assert model.replay_buffer.size() == 10_400 and model._n_updates == 3200 and model.exploration_rate == 0.02
    assert task.score(np.mean([episode["r"] for episode in model.ep_info_buffer])) > 0.5


def test_lists_arrays_and_data_frames_equivalent(tmp_path):
    dataset = collect_columns(NoiseEnv())
    frame = pd.DataFrame({name: dataset[name] for name in COLUMN_NAMES if "observations" not in name})
    frame[list("abcde")], frame[list("ABCDE")] = (
        np.array(dataset["observations"]),
        np.array(dataset["next_observations"]),
    )
    frame.to_csv(tmp_path / "dataset.csv")
    frame = pd.read_csv(tmp_path / "dataset.csv").set_axis(range(200, 0, -1))
    tables = {name: frame.get(name) for name in COLUMN_NAMES} | {
        "observations": frame[list("abcde")],
        "next_observations": frame[list("ABCDE")],
    }
    expected = get_parameter_vector(fit_model(dataset).q_net)
    for columns in ({name: np.array(column) for name, column in dataset.items()}, tables):
        np.testing.assert_array_equal(get_parameter_vector(fit_model(columns).q_net), expected)


@pytest.mark.bounds
@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (MIXED, spaces.Discrete(3, start=-1)),
        (spaces.Box(0, 255, (36, 37, 3), np.uint8), spaces.MultiBinary((2, 3))),
        (spaces.Dict(image=spaces.Box(0, 255, (9, 9, 1), np.uint8), code=spaces.Discrete(3)), spaces.Discrete(2)),
        (spaces.Discrete(9, start=4), spaces.Box(-2, 2, (2,))),
    ],
)
def test_buffer_holds_preprocessed_dataset(observation_space, action_space, n_envs):
    dataset = collect_columns(ActionSumEnv(observation_space, action_space), 20)
    env = DummyVecEnv([lambda: ActionSumEnv(observation_space, action_space)] * n_envs)
    model = fit_model(dataset, env, 2, buffer_size=24, batch_size=8)
    buffer, rows = model.replay_buffer, -(-20 // n_envs)
    for step in range(20):
        env, row = divmod(step, rows)
        np.testing.assert_array_equal(buffer.actions[row, env], np.ravel(dataset["actions"][step]))
        for name in ("observations", "next_observations"):
            converted, stored = model.policy.obs_to_tensor(dataset[name][step])[0], getattr(buffer, name)
            for key in converted if isinstance(converted, dict) else [None]:
                expected, actual = (converted, stored) if key is None else (converted[key], stored[key])
                np.testing.assert_array_equal(actual[row, env].ravel(), expected.ravel())
    assert model.fit(**dataset, n_updates=0, progress_bar=False).replay_buffer.size() == rows
    dataset["rewards"] = np.add(dataset["rewards"], 0.5)
    model.set_random_seed(1)
    model.learn(24).fit(**dataset, n_updates=2, progress_bar=False)  # overwrites online rows
    assert buffer.full and buffer.rewards[buffer.pos - 1, 0] == np.float32(dataset["rewards"][rows - 1])


@pytest.mark.parametrize("buffer_class", [None, NStepReplayBuffer])
def test_n_step_returns_stop_at_discontinuities(buffer_class):
    states = np.array([0, 1, 2, 3, 4, 5, 7, 8])  # the step from 6 was not logged
    columns = states, [0] * 8, 2.0**states, states + 1, states == 1, states == 3
    dataset, env = dict(zip(COLUMN_NAMES, columns, strict=True)), NoiseEnv(spaces.Discrete(10))
    model = fit_model(dataset, env, 0, FastDQN, n_steps=3, gamma=1, replay_buffer_class=buffer_class)
    batch = sample_batch(model.fit(**dataset, n_updates=0, progress_bar=False), 300)
    transitions = set(zip(batch.observations.ravel(), batch.rewards, batch.discounts, strict=True))
    assert transitions == {
        (0, 3, 0),
        (1, 2, 0),
        (2, 12, 1),
        (3, 8, 1),
        (4, 48, 1),
        (5, 32, 1),
        (7, 384, 1),
        (8, 256, 1),
    }
    assert set(sample_batch(fit_model(dataset, env, 0), 300).rewards) == set(
        2.0**states
    )  # the default n_steps is overridden


def test_next_masks_default_to_following_row():
    masks = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 1]])
    dataset = dict(zip(COLUMN_NAMES, ([0, 1, 2], [0, 1, 2], [0, 0, 0], [1, 2, 3], [0, 0, 0]), strict=False))
    model = fit_model(dataset | {"action_masks": masks}, NoiseEnv(spaces.Discrete(4)))
    batch = sample_batch(model, 50)
    np.testing.assert_array_equal(batch.masks, masks[batch.observations.ravel()])
    np.testing.assert_array_equal(batch.weights, batch.actions < 2)
    np.testing.assert_array_equal(batch.next_masks[batch.actions < 2], masks[batch.actions[batch.actions < 2] + 1])
    with pytest.warns(UserWarning, match="trained with action masks"):
        model.predict(0)


def test_next_masks_of_unsorted_rows_come_from_equal_observations():
    masks, states = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1], [1, 1, 1]]), np.array([2, 0, 3, 1])
    columns = states, [0] * 4, [0] * 4, (states + 1) % 4, [0] * 4
    dataset = dict(zip(COLUMN_NAMES, columns, strict=False)) | {"action_masks": masks[states]}
    batch = sample_batch(fit_model(dataset, NoiseEnv(spaces.Discrete(9)), 0), 50)
    np.testing.assert_array_equal(batch.next_masks, masks[batch.next_observations.ravel()])
    with pytest.raises(ValueError, match=r"4 of 4 next observations .* pass next_action_masks"):
        fit_model(dataset | {"next_observations": states + 4}, NoiseEnv(spaces.Discrete(9)), 0)


@pytest.mark.parametrize("key", [None, "image"])
def test_flattened_images_have_env_channel_order(key):
    images, space = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3)), spaces.Box(0, 255, (5, 6, 3), np.uint8)
    for column in (images.reshape(4, -1), pd.Series(list(images)), np.moveaxis(images, 3, 1)):
        column, env = ({key: column}, NoiseEnv(spaces.Dict({key: space}))) if key else (column, NoiseEnv(space))
        dataset = dict(zip(COLUMN_NAMES, (column, [0] * 4, [0] * 4, column, [1] * 4), strict=False))
        stored = fit_model(dataset, env, 0, buffer_size=4).replay_buffer.observations
        np.testing.assert_array_equal((stored[key] if key else stored)[:, 0], np.moveaxis(images, 3, 1))


def test_vec_normalize_statistics_match_stepping():
    def make_normalized_env():
        return VecNormalize(make_vec_env("CartPole-v1", seed=0))

    dataset, stepped = collect_columns(gym.make("CartPole-v1")), make_normalized_env()
    stepped.reset()
    for action in dataset["actions"]:
        stepped.step([action])
    fitted = fit_model(dataset, make_normalized_env(), replay_buffer_class=ReplayBuffer).get_vec_normalize_env()
    np.testing.assert_allclose(fitted.obs_rms.var, stepped.obs_rms.var, rtol=0.02)
    np.testing.assert_allclose(fitted.ret_rms.var, stepped.ret_rms.var)
    with pytest.raises(ValueError, match="VecNormalize must be the outermost"):
        fit_model(
            collect_columns(NoiseEnv(spaces.Box(-1, 1, (8,)), spaces.Discrete(2))),
            VecFrameStack(make_normalized_env(), 2),
        )


def replace_row_7(column, value):
    return [*column[:7], value, *column[8:]]


@pytest.mark.parametrize(
    ("name", "modify_column", "message"),
    [
        ("observations", lambda column: replace_row_7(column, np.full(5, np.nan)), "observations .* row 7"),
        ("actions", lambda column: replace_row_7(column, 3), "actions .* row 7 has 3"),
        ("rewards", lambda column: replace_row_7(column, "n/a"), "rewards .* row 7 has n/a"),
        ("rewards", lambda column: replace_row_7(column, 1e300), "rewards .* row 7"),
        ("truncated", lambda column: column[1:], "as many rows"),
        ("action_masks", lambda _: replace_row_7([[1, 1, 1]] * 200, [0, 0, 0]), "legal under action_masks, but row 7"),
        ("next_action_masks", lambda _: np.ones((200, 3)), "needs action_masks"),
        ("held_out_fraction", lambda _: 1, "held_out_fraction"),
        ("terminated", lambda _: None, "without terminated"),
        ("caution", lambda _: -1, "caution"),
        ("actions", lambda column: column, "200 rows, but the replay buffer holds 199: raise buffer_size"),
    ],
)
def test_invalid_dataset_raises_without_side_effects(name, modify_column, message):
    dataset, model = collect_columns(NoiseEnv()), NesPAQL("MlpPolicy", NoiseEnv(), buffer_size=199)
    with pytest.raises(ValueError, match=message):
        model.fit(**dataset | {name: modify_column(dataset.get(name))}, n_updates=5)
    assert model.replay_buffer.size() == model._n_updates == model._run_state.offline_step_count == 0
