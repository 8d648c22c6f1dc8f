"""`fit` on datasets: the held-out split, repeated calls, callbacks, logs and the rewards' units."""

import io

import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_accelq import NesPAQL, TransitionDataset
from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.dqn.callbacks import CheckpointCallback
from sb3_accelq.dqn.offline import caution, loop
from sb3_accelq.dqn.offline import model as offline_model
from sb3_accelq.dqn.offline.identity import hash_rows
from sb3_accelq.dqn.offline.reading import select_rows
from sb3_accelq.experiments.reproduce import offline_tasks

SPACES = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)


def make_dataset(row_count=2000, episode_length=50, seed=0, digits=9):
    """The action `x > 0` pays 1, and the controller selects it in 30% of the steps. Few digits make rows recur."""
    rng, length = np.random.default_rng(seed), episode_length
    states = rng.uniform(-1, 1, (row_count // length, length + 1)).round(digits).astype(np.float32) + 0
    x, next_x, is_correct = states[:, :-1].reshape(-1, 1), states[:, 1:].reshape(-1, 1), rng.random(row_count) < 0.3
    actions, truncated = ((x[:, 0] > 0) == is_correct).astype(int), np.arange(row_count) % length == length - 1
    return TransitionDataset(Transitions(x, actions, is_correct * 1.0, next_x, truncated & False, truncated), *SPACES)


def select_dataset(dataset, rows):
    return TransitionDataset(select_rows(dataset.transitions, np.array(rows)), *SPACES)


def create_model(n_envs=1, **settings):
    return NesPAQL("MlpPolicy", DummyVecEnv([lambda: NoiseEnv(*SPACES)] * n_envs), seed=0, **settings)


def fit(model, dataset, n_updates=0, **options):
    return model.fit(dataset, n_updates=n_updates, progress_bar=False, **options)


def reload(model):
    model.save(file := io.BytesIO())
    return NesPAQL.load(io.BytesIO(file.getvalue()))


def get_stored_inputs(model):
    return model.replay_buffer.observations[: model.replay_buffer.size()].ravel()


@pytest.fixture
def get_held_out(monkeypatch):
    monkeypatch.setattr(offline_model, "evaluate_policy_offline", lambda data, held_out, *_: held_out)
    return NesPAQL.evaluate_offline


@pytest.mark.parametrize("digits", [9, 0])
@pytest.mark.parametrize(("episode_length", "unit"), [(1, 1), (50, 50), (2000, 40)])
def test_held_out_rows_are_whole_episodes_or_blocks_and_survive_saving(get_held_out, episode_length, unit, digits):
    dataset = make_dataset(2000, episode_length, digits=digits)
    model = fit(create_model(), dataset)
    held_out, stored_count = get_held_out(reload(model), dataset), model.replay_buffer.size()
    assert 1550 < stored_count < 1650
    if digits:
        np.testing.assert_array_equal(get_stored_inputs(model), dataset.transitions.observations[~held_out, 0])
        assert not np.ptp(held_out.reshape(-1, unit) * 1, axis=1).any()
        assert np.count_nonzero(np.diff(held_out)) < 30 and held_out[:700].any() and held_out[-700:].any()
    else:  # a row next to a training run can equal the row that continues that run in the buffer
        assert 0 <= 2000 - stored_count - held_out.sum() < 20
    assert get_held_out(model, make_dataset(2000, episode_length, seed=1, digits=digits)).all()


def test_short_logs_and_columns_are_not_split():
    assert fit(create_model(), make_dataset(950)).replay_buffer.size() == 950
    assert fit(create_model(), make_dataset(), held_out_fraction=0).replay_buffer.size() == 2000
    assert create_model().fit(*make_dataset().transitions[:5], 0, progress_bar=False).replay_buffer.size() == 2000


def test_trained_rows_stay_known_in_another_order_and_under_another_reward(get_held_out):
    dataset, order = make_dataset(), np.random.default_rng(0).permutation(2000)
    held_out = get_held_out(model := fit(create_model(), dataset), dataset)
    dataset.transitions.rewards[:] = 5
    np.testing.assert_array_equal(get_held_out(model, select_dataset(dataset, order)), held_out[order])


def test_grown_log_keeps_rows_on_their_side(get_held_out):
    dataset = make_dataset(3000)
    before = get_held_out(model := fit(create_model(), select_dataset(dataset, range(2000))), dataset)
    after = get_held_out(fit(model, dataset), dataset)
    np.testing.assert_array_equal(after[:2000], before[:2000])
    assert before[2000:].all() and 0.1 < after[2000:].mean() < 0.3
    np.testing.assert_array_equal(get_stored_inputs(model), dataset.transitions.observations[~after, 0])


@pytest.mark.parametrize("digits", [9, 0])
@pytest.mark.parametrize("settings", [{}, {"n_envs": 4}, {"replay_buffer_class": ReplayBuffer}])
def test_only_new_rows_are_stored(settings, digits):
    dataset, model = make_dataset(400, digits=digits), create_model(buffer_size=1000, **settings)
    for log, expected in [(dataset, 400), (dataset, 400), (make_dataset(400, seed=1, digits=digits), 800)]:
        assert fit(model, log).replay_buffer.size() * model.n_envs == model._run_state.offline_step_count == expected
    with pytest.raises(ValueError, match="overwrite 200 rows of an earlier log: raise buffer_size"):
        fit(model, make_dataset(400, seed=2, digits=digits))
    assert model.replay_buffer.size() * model.n_envs == 800
    assert fit(reload(model), dataset).replay_buffer.size() * model.n_envs == 400  # `save` omits the buffer


def test_row_hashes_are_stable():
    """Saved models hold these hashes. The expected value is computed with Python's integers."""

    def mix_bits(value):
        value = value * 0x9E3779B97F4A7C15 % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            value = (value ^ value >> shift) * factor % 2**64
        return value ^ value >> 31

    expected = mix_bits(sum(byte * mix_bits(index) for index, byte in enumerate([1, 2, 3, 4], 1)))
    assert hash_rows({"b": np.uint8([[2, 3]]), "a": np.uint8([1])}, np.uint8([4])).tolist() == [expected]


def test_result_is_independent_of_reward_units():
    inputs, results = np.linspace(-1, 1, 101, dtype=np.float32)[:, None], []
    for offset, factor in [(0, 1), (1000, 1), (-0.01, 1e-4)]:
        dataset = make_dataset(500)
        dataset.transitions.rewards[:] = offset + factor * dataset.transitions.rewards
        model = fit(create_model(), dataset, 40)
        results.append((model.predict_q_values(inputs) - offset / (1 - float(np.float32(0.99)))) / factor)
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=0.05)
    assert ((results[0].argmax(1) == 1) == (inputs[:, 0] > 0)).mean() > 0.9


def test_transients_stay_distinct_in_a_log_that_settles():
    """Nine rows in ten are within 1e-7 of the setpoint, and 3% hold a sensor's error code."""
    dataset = make_dataset(900)
    (inputs := dataset.transitions.observations)[90:] *= 1e-7
    inputs[-27:] = -9999
    model = reload(fit(create_model(), dataset, 10))
    low, middle, high = model.q_net.scaling.inputs[0](th.tensor([[-0.9], [0.3], [0.9]])).ravel().tolist()
    assert high - middle > 0.15 * (high - low) > 0.5


def test_callbacks_count_gradient_steps(tmp_path):
    model, steps = create_model(), []
    saver = callbacks.CheckpointCallback(4, tmp_path)
    stopper = callbacks.ConvertCallback(lambda *_: steps.append(model.num_timesteps) or len(steps) < 9)
    fit(model, make_dataset(100), 500, callback=[saver, stopper])
    assert steps == list(range(1, 10)) and (model._n_updates, model.num_timesteps) == (9, 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rl_model_4_steps.zip", "rl_model_8_steps.zip"]
    loaded = NesPAQL.load(tmp_path / "rl_model_8_steps")
    assert (loaded._n_updates, loaded.num_timesteps) == (8, 0)


def test_interrupted_fit_resumes_from_checkpoint(tmp_path):
    def interrupt(*_):
        if model.num_timesteps == 5:
            raise KeyboardInterrupt
        return True

    model, dataset = create_model(), make_dataset(100)
    with pytest.raises(KeyboardInterrupt):
        fit(model, dataset, 50, callback=[CheckpointCallback(tmp_path / "run"), callbacks.ConvertCallback(interrupt)])
    loaded = fit(NesPAQL.load(tmp_path / "run", model.env), dataset, 3)
    assert (model.num_timesteps, loaded.num_timesteps, loaded._n_updates, loaded.replay_buffer.size()) == (0, 0, 8, 100)


def test_logs_hold_held_out_metrics(tmp_path, monkeypatch, get_held_out):
    monkeypatch.setattr(loop, "MIN_UPDATES", 1)
    monkeypatch.setattr(loop, "MAX_UPDATES", 40)
    model, dataset = create_model(), make_dataset()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    data = select_rows(dataset.transitions, get_held_out(fit(model, dataset, None), dataset))
    logs, q_values = pd.read_csv(tmp_path / "progress.csv"), model.predict_q_values(data.observations)
    assert logs["train/n_updates"].tolist() == list(range(2, 41, 2))
    targets = data.rewards + 0.99 * model.predict_q_values(data.next_observations).max(1)
    residual = abs(q_values[np.arange(len(targets)), data.actions] - targets).mean()
    assert logs["held_out/bellman_residual"].iloc[-1] == pytest.approx(residual, rel=1e-3)
    assert logs["held_out/action_distance"].iloc[-1] == pytest.approx((q_values.argmax(1) != data.actions).mean())


def test_conservative_term_decays_during_learn(monkeypatch):
    monkeypatch.setattr(caution, "HALF_LIFE", 4)
    dataset = make_dataset(600)
    model = fit(create_model(), dataset, 4)
    weight, margin = model._get_online_conservative_term()
    assert reload(model.learn(16))._get_online_conservative_term() == (weight / 4, margin)
    assert model.learn(80)._get_online_conservative_term() is None
    assert fit(model, dataset, 4, caution=0)._get_online_conservative_term() is None


def test_dataset_with_columns_raises():
    with pytest.raises(ValueError, match="Pass n_updates= and callback= by keyword"):
        create_model().fit(make_dataset(100), 500)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("Heater", "clean"), ("Integrator", "clean"), ("Pendulum", "clean"), ("Heating", "noisy")]
)
def test_fit_matches_reference_and_learn_keeps_it(name, kind):
    task = offline_tasks.TASKS[name]
    model = fit(NesPAQL("AutoPolicy", task.make_env(), seed=0), offline_tasks.collect_log(task, kind, 10_000, 0), None)
    reference = offline_tasks.measure_return(task, task.create_reference, 0)
    for minimum in (0.95, 0.85):
        result = offline_tasks.measure_return(task, lambda _: lambda obs: model.predict(obs, deterministic=True)[0], 0)
        assert task.compute_score(result, reference) > minimum
        model.learn(2000)
