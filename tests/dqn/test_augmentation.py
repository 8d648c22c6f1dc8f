"""Tests of `random_shift`. The oracle pads an image with its edge pixels and crops it."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv, get_parameter_vector

from sb3_accelq import FastDQN
from sb3_accelq.dqn import augmentation, trainer
from sb3_accelq.replay import CompactReplayBuffer

IMAGE = spaces.Box(0, 255, (2, 36, 40), np.uint8)
DICT_SPACE = spaces.Dict(image=IMAGE, grid=spaces.Box(0, 255, (1, 5, 5), np.uint8), side=spaces.Discrete(2))
SETTINGS = {"learning_starts": 60, "buffer_size": 60, "batch_size": 40, "learning_rate": 1e-5, "seed": 0}
MAX_SHIFT = 3


def pad_and_crop(images, shifts):
    padded = np.pad(images, [(0, 0), (0, 0), (MAX_SHIFT, MAX_SHIFT), (MAX_SHIFT, MAX_SHIFT)], "edge")
    return np.array(
        [image[:, y : y + 36, x : x + 40] for image, (y, x) in zip(padded, shifts + MAX_SHIFT, strict=True)]
    )


@pytest.mark.parametrize("space", [IMAGE, DICT_SPACE])
def test_update_matches_cropped_images(every_learner, space, monkeypatch):
    def compute_update(**kwargs):
        model = FastDQN("AutoPolicy", NoiseEnv(space), double_q=True, device=every_learner, **SETTINGS, **kwargs)
        start = get_parameter_vector(model.learn(60).policy)
        model.train(6, 40)
        return get_parameter_vector(model.policy) - start

    def sample_cropped(buffer, uniforms, *_):
        batch, shifts = original_sample_batch(buffer, uniforms), next(shift_iterator)
        sides = [
            side | {"image": pad_and_crop(side["image"], offsets)}
            if isinstance(side, dict)
            else pad_and_crop(side, offsets)
            for side, offsets in zip((batch.observations, batch.next_observations), shifts, strict=True)
        ]
        return batch._replace(observations=sides[0], next_observations=sides[1])

    all_shifts = np.random.default_rng(0).integers(-MAX_SHIFT, MAX_SHIFT + 1, (6, 2, 40, 2))
    original_sample_batch = CompactReplayBuffer.sample_batch
    shift_iterator, unshifted = iter(all_shifts), compute_update()
    monkeypatch.setattr(trainer, "sample_shifts", lambda *_: next(shift_iterator))
    actual = compute_update(random_shift=MAX_SHIFT)
    shift_iterator = iter(all_shifts)
    monkeypatch.setattr(CompactReplayBuffer, "sample_batch", sample_cropped)
    assert np.linalg.norm(actual - compute_update()) < 1e-3 * np.linalg.norm(actual - unshifted)


def test_shifts_uniform_and_independent():
    rng = np.random.default_rng(0)
    shifts = np.array([augmentation.sample_shifts(rng, 33, 1)[:, -1].ravel() for _ in range(8100)])
    combinations, counts = np.unique(shifts, axis=0, return_counts=True)
    assert len(combinations) == 3**4 and abs(combinations).max() == 1 and abs(counts - 100).max() < 40


def test_resume_matches_uninterrupted_run():
    def train_first_half():
        return FastDQN("CnnPolicy", NoiseEnv(IMAGE), random_shift=MAX_SHIFT, device="cpu", **SETTINGS).learn(72)

    uninterrupted, saved = train_first_half().learn(12, reset_num_timesteps=False), train_first_half()
    saved.save_checkpoint(file := io.BytesIO())
    resumed = FastDQN.load(file, saved.env, "cpu", force_reset=False).learn(12, reset_num_timesteps=False)
    th.testing.assert_close(resumed.policy.state_dict(), uninterrupted.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("space", "max_shift", "message"), [(None, 1, "requires a uint8 image"), (IMAGE, 18, "less than half")]
)
def test_invalid_shift_raises(space, max_shift, message):
    with pytest.raises(ValueError, match=message):
        FastDQN("AutoPolicy", NoiseEnv(space), random_shift=max_shift, **SETTINGS)
    model = FastDQN("AutoPolicy", NoiseEnv(space), **SETTINGS)
    with pytest.raises(ValueError, match=message):
        model.random_shift = max_shift
    assert model.random_shift == 0
