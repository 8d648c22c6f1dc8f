"""The replay buffer against a list of transitions."""

import itertools
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from helpers import NoiseEnv
from scipy.stats import chisquare
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_accelq
from sb3_accelq import memory
from sb3_accelq.replay import CompactReplayBuffer
from sb3_accelq.replay.normalization import REWARDS, get_normalized_fields

pytestmark = pytest.mark.bounds
GAMMA, ACTIONS = 0.9, spaces.Discrete(3)
KINDS = ["vector", "discrete", "stack", "stack_last", "repeat_padded", "plain_image", "dict", "repeated_rows"]


class ObservationSource:
    """One env's observations of a given kind."""

    def __init__(self, kind, rng, depth):
        self.kind, self.rng, self.depth = kind, rng, depth
        self.reset()

    def sample_frame(self):
        # From a small set, so that frames also repeat by chance, and some are blank.
        return np.full((12, 11), self.rng.integers(4), np.uint8) * (np.arange(11, dtype=np.uint8) + 1)

    def reset(self):
        first = self.sample_frame()
        self.frames = [first if self.kind == "repeat_padded" else 0 * first] * (self.depth - 1) + [first]
        return self.get_observation()

    def step(self):
        self.frames = [*self.frames[1:], self.sample_frame()]
        return self.get_observation()

    def get_observation(self):
        vector, stack = self.rng.normal(size=3).astype(np.float32), np.stack(self.frames)
        return {
            "vector": vector,
            "discrete": np.array([self.rng.integers(10**6)]),
            "stack_last": np.moveaxis(stack, 0, -1),
            "plain_image": self.rng.integers(256, size=(3, 9, 9), dtype=np.uint8),
            "repeated_rows": np.eye(16, dtype=np.float32)[self.rng.integers(3, size=16)],
            "dict": {"image": stack, "vector": vector},
        }.get(self.kind, stack)


def infer_space(observation):
    if isinstance(observation, dict):
        return spaces.Dict({key: infer_space(leaf) for key, leaf in observation.items()})
    if observation.dtype == np.int64:
        return spaces.Discrete(10**6)
    return spaces.Box(0, 255, observation.shape, observation.dtype)


def stack_observations(observations):
    if isinstance(observations[0], dict):
        return {key: stack_observations([obs[key] for obs in observations]) for key in observations[0]}
    return np.stack(observations)


def generate_rows(kind, n_envs, rng):
    """Rows of one transition for each env, with terminations, timeouts and unsignalled resets."""
    depth = int(rng.integers(1, 7))
    sources = [ObservationSource(kind, rng, depth) for _ in range(n_envs)]
    current = [source.get_observation() for source in sources]
    while True:
        row = []
        for env, source in enumerate(sources):
            end = rng.choice(["", "terminal", "timeout", "reset"], p=[0.79, 0.07, 0.07, 0.07])
            mask = np.append(rng.random(2) < 0.5, True)
            step = {"action": rng.integers(3), "reward": np.float32(rng.normal()), "end": end, "mask": mask}
            row.append(SimpleNamespace(obs=current[env], next_obs=source.step(), **step))
            current[env] = source.reset() if end else row[-1].next_obs
        yield row


def add_row(buffer, row, masked=False):
    buffer.add(
        stack_observations([step.obs for step in row]),
        stack_observations([step.next_obs for step in row]),
        np.array([step.action for step in row]),
        np.array([step.reward for step in row]),
        np.array([step.end in ("terminal", "timeout") for step in row]),
        [{"TimeLimit.truncated": step.end == "timeout"} for step in row],
    )
    if masked:
        masks = np.array([step.mask for step in row])
        buffer.set_masks(buffer.pos - 1, ~masks, masks)


def get_reference_window(trajectory, n_steps):
    window = trajectory[:1]
    for following in trajectory[1:n_steps]:
        last = window[-1]
        # An unsignalled reset to an identical observation continues the trajectory.
        if last.end in ("terminal", "timeout") or pickle.dumps(last.next_obs) != pickle.dumps(following.obs):
            break
        window.append(following)
    return window


def assert_matches_history(buffer, history, masked=False):
    capacity, n_envs = buffer.buffer_size, buffer.n_envs
    times = range(max(len(history) - capacity, 0), len(history))
    starts = list(itertools.product(times, range(n_envs)))
    batch = buffer.gather(np.array([t % capacity * n_envs + env for t, env in starts]), np.ones(len(starts)))
    windows = [
        get_reference_window([row[env] for row in history[t : t + buffer.n_steps]], buffer.n_steps) for t, env in starts
    ]
    assert buffer.size() == len(times)
    np.testing.assert_equal(batch.observations, stack_observations([window[0].obs for window in windows]))
    np.testing.assert_equal(batch.next_observations, stack_observations([window[-1].next_obs for window in windows]))
    np.testing.assert_equal(batch.actions, [window[0].action for window in windows])
    returns = [sum(GAMMA**k * step.reward for k, step in enumerate(window)) for window in windows]
    np.testing.assert_allclose(batch.rewards, returns, atol=1e-5)
    np.testing.assert_allclose(batch.discounts, [GAMMA ** len(w) * (w[-1].end != "terminal") for w in windows], 1e-6)
    if masked:
        np.testing.assert_equal(batch.next_masks, [window[-1].mask for window in windows])
        np.testing.assert_equal(batch.masks, [~window[0].mask for window in windows])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.subsample(2)
def test_buffer_matches_list(kind, n_envs):
    options = itertools.product([1, 4], [None, 0.6], [False, True], [False, True])
    for seed, (n_steps, exponent, optimize_memory, masked) in enumerate(options):
        rng = np.random.default_rng([seed, n_envs, KINDS.index(kind)])
        rows, history = generate_rows(kind, n_envs, rng), []
        space, size = infer_space(next(rows)[0].obs), int(rng.integers(1, 20)) * n_envs
        buffer = CompactReplayBuffer(
            size, space, ACTIONS, "cpu", n_envs, optimize_memory, True, n_steps, GAMMA, exponent
        )
        for time in range(60):
            history.append(next(rows))
            add_row(buffer, history[-1], masked)
            if time % 13 == 4:
                buffer = pickle.loads(pickle.dumps(buffer))
            if time % 8 == 0:
                assert_matches_history(buffer, history, masked)
                slots = buffer.sample_batch(rng.random(50), importance_exponent=0.4).slots
                assert slots.min() >= 0 and slots.max() < buffer.size() * n_envs


def create_filled_buffer(size, rows, n_envs=1, kind="vector", **options):
    history = list(itertools.islice(generate_rows(kind, n_envs, np.random.default_rng(0)), rows))
    buffer = CompactReplayBuffer(size, infer_space(history[0][0].obs), ACTIONS, "cpu", n_envs, **options)
    for row in history:
        add_row(buffer, row)
    return buffer, history


def test_format_2_fixture_loads():
    """Version 0.5.0 saved these 30 rows in a buffer of 12, and then set the priorities."""
    buffer = pickle.loads((Path(__file__).parents[1] / "fixtures" / "buffer_format_2.pkl").read_bytes())
    history = list(itertools.islice(generate_rows("dict", 2, np.random.default_rng(0)), 40))
    assert (buffer.n_steps, buffer.pos, buffer.full, get_normalized_fields(buffer)) == (3, 6, True, (REWARDS,))
    assert buffer.discontinuities.any()
    assert_matches_history(buffer, history[:30], masked=True)
    np.testing.assert_allclose(buffer.priorities.leaves[:24], np.sqrt(np.arange(1, 25)), 1e-5)
    assert buffer.priorities.max_priority == pytest.approx(24**0.5)
    assert buffer.__getstate__()["columns"].keys() >= {"cuts", "masks", "next_masks"}
    for row in history[30:]:
        add_row(buffer, row, masked=True)
    assert_matches_history(buffer, history, masked=True)


@pytest.mark.parametrize("attribute", ["pos", "rewards"])
def test_add_rejects_row_outside_columns(attribute):
    buffer, history = create_filled_buffer(40, 11, n_envs=2)
    setattr(buffer, attribute, {"pos": 20, "rewards": buffer.rewards[:5]}[attribute])
    with pytest.raises(ValueError, match="one shape, and contain the row pos"):
        add_row(buffer, history[0])


def test_prioritized_frequencies_and_weights():
    rng = np.random.default_rng(0)
    buffer, _ = create_filled_buffer(40, 11, n_envs=2, priority_exponent=0.7)
    errors = rng.normal(size=22).astype(np.float32)
    buffer.priorities.update_priorities(np.arange(22), errors)
    probabilities = (np.abs(errors.astype(float)) + 1e-6) ** 0.7
    probabilities /= probabilities.sum()
    batches = [buffer.sample_batch(rng.random(8), importance_exponent=0.5) for _ in range(4000)]
    counts = np.bincount(np.concatenate([batch.slots for batch in batches]), minlength=22)
    assert chisquare(counts, 32_000 * probabilities).pvalue > 0.01
    for batch in batches[:20]:
        weights = (22 * probabilities[batch.slots]) ** -0.5
        np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-5)
    assert chisquare(np.bincount(buffer.sample_batch(rng.random(20_000)).slots)).pvalue > 0.01


def test_new_transition_gets_max_priority():
    buffer, history = create_filled_buffer(10, 3, priority_exponent=0.5)
    buffer.priorities.update_priorities(np.arange(3), np.array([9, 0.25, 4], np.float32))
    add_row(buffer, history[0])
    np.testing.assert_allclose(buffer.priorities.leaves[:5], [3, 0.5, 2, 3, 0], atol=1e-5)


def test_importance_exponent_anneals_to_one(monkeypatch):
    exponents, sample_batch = [], CompactReplayBuffer.sample_batch
    monkeypatch.setattr(
        CompactReplayBuffer, "sample_batch", lambda *args: exponents.append(args[3]) or sample_batch(*args)
    )
    sb3_accelq.FastDQN("MlpPolicy", NoiseEnv(), prioritized_replay=True, learning_starts=0, train_freq=25).learn(100)
    assert exponents == pytest.approx([0.55, 0.7, 0.85, 1.0])


@pytest.mark.parametrize("n_steps", [1, 3])
def test_samples_match_sb3_with_vec_normalize(n_steps):
    env = VecNormalize(make_vec_env(NoiseEnv, seed=0), clip_reward=1e9)
    sb3_buffer = DQN("MlpPolicy", env, n_steps=n_steps, buffer_size=64, learning_starts=10**6).learn(100).replay_buffer
    compact_buffer = CompactReplayBuffer.from_sb3(sb3_buffer)
    compact_buffer.n_steps = n_steps
    rows = np.arange(64)
    expected, actual = (
        sb3_buffer._get_samples((rows + sb3_buffer.pos) % 64, env),
        compact_buffer._get_samples(rows, env),
    )
    for name, value in expected._asdict().items():
        if value is not None:
            np.testing.assert_allclose(getattr(actual, name), value, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("kind", ["vector", "stack_last"])
def test_from_sb3_is_lossless(kind):
    compact_buffer, history = create_filled_buffer(40, 33, n_envs=2, kind=kind)
    sb3_buffer = ReplayBuffer(40, compact_buffer.observation_space, ACTIONS, "cpu", 2)
    for row in history:
        add_row(sb3_buffer, row)
    converted = CompactReplayBuffer.from_sb3(sb3_buffer)
    converted.n_steps, converted.gamma = 3, GAMMA
    assert_matches_history(converted, history[-20:])


def test_pickle_stores_one_frame_per_step():
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(204, 84, 84), dtype=np.uint8)
    buffer = CompactReplayBuffer(20_000, spaces.Box(0, 255, (4, 84, 84), np.uint8), ACTIONS)
    empty = len(pickle.dumps(buffer))
    for t in range(200):
        buffer.add(frames[None, t : t + 4], frames[None, t + 1 : t + 5], np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    assert empty < 200_000 and 7056 < (len(pickle.dumps(buffer)) - empty) / 200 < 7500


def test_allocation_is_lazy_and_checked(monkeypatch):
    image = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    model = sb3_accelq.FastDQN("MlpPolicy", NoiseEnv(image), buffer_size=10**12)
    assert model.predict(image.sample())[0] in model.action_space
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9))
    model = sb3_accelq.FastDQN("MlpPolicy", NoiseEnv(image), buffer_size=10**6)
    with pytest.raises(MemoryError, match=r"needs 28\.3 GB.*1\.0 GB are available"):
        model.learn(10**6)
    assert model.learn(8).replay_buffer.size() == 8


@pytest.mark.parametrize("buffer", [None, ReplayBuffer])
@pytest.mark.parametrize("limit", ["cgroup v2", "cgroup v1", "slurm"])
def test_job_memory_limit_applies(limit, buffer, tmp_path, monkeypatch):
    """Each limit leaves 0.5 GB. In a cgroup, the limit is an ancestor's, and cached files can be dropped."""
    files = {
        "cgroup v2": {
            "membership": "0::/job/step",
            "job/step/memory.max": "max",
            "job/memory.max": "1000000000",
            "job/memory.current": "900000000",
            "job/memory.stat": "anon 500000000\ninactive_file 400000000",
        },
        "cgroup v1": {
            "membership": "5:cpu:/other\n4:memory:/not/mounted/here",
            "memory/memory.limit_in_bytes": "600000000",
            "memory/memory.usage_in_bytes": "100000000",
        },
        "slurm": {"membership": ""},
    }[limit]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "PROC_CGROUP_FILE", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    if limit == "slurm":
        monkeypatch.setenv("SLURM_MEM_PER_NODE", str(psutil.Process().memory_info().rss // 2**20 + 477))
    model = sb3_accelq.FastDQN("MlpPolicy", NoiseEnv(spaces.Box(-1, 1, (100,))), replay_buffer_class=buffer)
    with pytest.raises(MemoryError, match=r"needs 0\.8 GB.*0\.5 GB are available"):
        model.learn(10**6)
