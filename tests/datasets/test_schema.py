"""A model matches columns and categories by name, also after it is saved."""

import json
import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_accelq import NesPAQL, TransitionDataset
from sb3_accelq.datasets.dataset import DatasetEnv
from sb3_accelq.dqn.offline.schema import bind_dataset

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "time": pd.date_range("2024-01-01", periods=40, freq="min"),
        "level": RNG.normal(size=40),
        "unit.mode": RNG.choice(["eco", "boost", "off"], 40),
        "°C": RNG.normal(size=40),
        "pump": RNG.choice(["on", "idle", "reverse"], 40),
        "stage": RNG.integers(1, 4, 40),
        "reward": RNG.normal(size=40),
    }
)
OBSERVATIONS = {
    "numeric": FRAME[["level", "°C"]].to_numpy(),
    "categorical": FRAME["unit.mode"].map({"boost": 0, "eco": 1, "off": 2}).to_numpy()[:, None],
}


def read(frame=FRAME, observations=("level", "unit.mode", "°C"), actions=("pump", "stage")):
    return TransitionDataset.from_frame(frame, observations, actions, "reward", "time")


def make_model(env):
    return NesPAQL("AutoPolicy", env, buffer_size=100, seed=0, policy_kwargs={"net_arch": [8]})


@pytest.fixture(scope="module")
def model():
    return make_model(read().make_env())


def test_predict_matches_columns_by_name(model, tmp_path):
    model.save(tmp_path / "model")
    table, expected = FRAME[FRAME.columns[::-1]], model.predict_q_values(OBSERVATIONS)
    assert np.ptp(expected, axis=0).min() > 0
    for each in (model, NesPAQL.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for batch in (table, table.to_dict("list")):
            np.testing.assert_array_equal(each.predict_q_values(batch), expected)
        for row in (table.iloc[3], table.iloc[3].to_dict()):
            np.testing.assert_allclose(each.predict_q_values(row), expected[3], atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"unit.mode": "turbo"}, r"'unit.mode' has the category 'turbo', but the model knows only \['boost', 'eco'"),
        ({"level": np.nan}, "'level' must be finite"),
        ({"level": [1, 2]}, "all scalars or all vectors"),
        ({"level": None}, r"\['level'\] are missing"),
    ],
)
def test_predict_names_invalid_column(model, changes, message):
    row = {name: value for name, value in (FRAME.iloc[0].to_dict() | changes).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        model.predict(row)


def test_decode_actions_restores_logged_values(model):
    actions, logged = read().transitions.actions, FRAME[["pump", "stage"]][:-1]
    assert pd.DataFrame(model.dataset_schema.decode_actions(actions)).to_dict() == logged.to_dict()
    assert model.dataset_schema.decode_actions(actions[5]) == logged.iloc[5].to_dict()


def test_bind_dataset_matches_columns_and_codes_by_name(model):
    recoded = FRAME.astype({"unit.mode": pd.CategoricalDtype(["unused", "off", "eco", "boost"])})
    recoded = recoded.astype({"pump": pd.CategoricalDtype(["reverse", "idle", "on"])})
    other = read(recoded, ["°C", "unit.mode", "level"], ["stage", "pump"])
    np.testing.assert_equal(tuple(bind_dataset(model, other)), tuple(read().transitions))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (read(FRAME.replace({"pump": {"on": "fast"}})), "'pump' has the category 'fast'"),
        (read(FRAME.assign(stage=FRAME.stage + 1)), "outside the model's spaces.*action_space"),
        (read(observations=["level", "°C"]), "The dataset's observations are .* but the model's are"),
        (read(FRAME[::2]), "period is 120 s, but the model's is 60 s"),
    ],
    ids=["category", "action", "column", "period"],
)
def test_bind_dataset_names_mismatch(model, dataset, message):
    with pytest.raises(ValueError, match=message):
        bind_dataset(model, dataset)


@pytest.mark.parametrize("is_dict", [False, True])
def test_model_of_another_env_records_names(is_dict):
    leaf, names = spaces.Box(-9, 9, (1,)), ["°C", "level"]
    space = spaces.Dict(dict.fromkeys(names, leaf)) if is_dict else spaces.Box(-9, 9, (2,))
    model = make_model(DatasetEnv(space, spaces.Discrete(5), None))
    with pytest.raises(ValueError, match=r"\['pump'\] are categorical.*make_env"):
        bind_dataset(model, read(FRAME, names, "pump"))
    assert model.dataset_schema is None
    values = FRAME[names].to_numpy(np.float32)[:-1]
    expected = {"°C": values[:, :1], "level": values[:, 1:]} if is_dict else values
    for order in (names, names[::-1]):
        np.testing.assert_equal(bind_dataset(model, read(FRAME, order, "stage")).observations, expected)
    np.testing.assert_allclose(model.predict_q_values(FRAME[:-1]), model.predict_q_values(expected), atol=1e-6)


def test_named_columns_are_raw_under_vec_normalize(tmp_path):
    env = VecNormalize(DummyVecEnv([read(observations=["level", "°C"]).make_env]))
    env.obs_rms.mean += 3
    (model := make_model(env)).save(tmp_path / "model")
    expected = model.predict_q_values(OBSERVATIONS["numeric"] - 3)
    np.testing.assert_allclose(model.predict_q_values(FRAME), expected, atol=1e-5)
    with pytest.raises(ValueError, match="VecNormalize"):
        NesPAQL.load(tmp_path / "model").predict(FRAME)


def test_dataset_env_cannot_be_stepped():
    with pytest.raises(RuntimeError, match=r"only declares the spaces.*set_env"):
        make_model(read().make_env()).learn(1)


@pytest.mark.slow
def test_onnx_metadata_suffices_to_feed_the_graph(model, tmp_path):
    model.save(tmp_path / "model")
    NesPAQL.load(tmp_path / "model").export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    columns, feeds = json.loads(session.get_modelmeta().custom_metadata_map["columns"]), {}
    for column in columns["observations"]:
        values, labels = FRAME[column["name"]], column["categories"]
        feeds.setdefault(column["input"], []).append(values.map(labels.index) if labels else values.astype("float32"))
    (q_values,) = session.run(["q"], {name: np.stack(parts, 1) for name, parts in feeds.items()})
    np.testing.assert_allclose(q_values, model.predict_q_values(OBSERVATIONS), atol=1e-5)
    actions = [{"name": "pump", "categories": ["idle", "on", "reverse"]}, {"name": "stage", "categories": None}]
    assert (columns["actions"], columns["period"]) == (actions, 60)
