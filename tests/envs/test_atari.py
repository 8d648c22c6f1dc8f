"""NativeAtari, compared with SB3's Atari wrappers."""

from contextlib import closing

import numpy as np
import psutil
import pytest
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from sb3_accelq import FastDQN, NativeAtari

PONG, INVADERS, BREAKOUT = "PongNoFrameskip-v4", "SpaceInvadersNoFrameskip-v4", "BreakoutNoFrameskip-v4"


def make_sb3_env(env_id, **env_kwargs):
    return VecTransposeImage(VecFrameStack(make_atari_env(env_id, seed=0, env_kwargs=env_kwargs), 4))


def play_game(env, action):
    """Repeat one action until the game is over, and return the result of each step."""
    env.reset()
    steps = [env.step(np.array([action]))]
    while "episode" not in steps[-1][3][0]:
        steps.append(env.step(np.array([action])))
    return steps


def test_pong_matches_sb3():
    native, reference = NativeAtari(PONG, seed=0), make_sb3_env(PONG)
    assert (native.observation_space, native.action_space) == (reference.observation_space, reference.action_space)
    games = play_game(native, 0), play_game(reference, 0)
    actual, expected = (game[-1][3][0]["episode"] for game in games)
    assert actual["r"] == expected["r"] == -21 and abs(actual["l"] - expected["l"]) < 50
    frames = [np.median([step[0][0] for step in game[100:120]], 0) for game in games]
    assert np.abs(frames[0] - frames[1]).mean() < 1


def test_episodic_life_reward_clipping_and_monitor_log(tmp_path):
    env = NativeAtari(INVADERS, seed=0, monitor_dir=tmp_path)
    steps = play_game(env, 1)
    hits, score = sum(step[1][0] for step in steps), steps[-1][3][0]["episode"]["r"]
    ends = [step[3][0] for step in steps if step[2][0]]
    assert len(ends) == 3 and all(end["terminal_observation"].shape == (4, 84, 84) for end in ends)
    assert {step[1][0] for step in steps} == {0, 1} and 5 * hits <= score and score % 5 == 0
    env.close()
    assert load_results(tmp_path).r.tolist() == [score]


def test_only_frame_limit_truncates():
    last = play_game(NativeAtari(BREAKOUT, seed=0, max_num_frames_per_episode=4000), 0)[-1][3][0]
    assert not last["TimeLimit.truncated"]
    last = play_game(NativeAtari(PONG, seed=0, max_num_frames_per_episode=100), 0)[-1][3][0]
    assert last["TimeLimit.truncated"] and last["episode"]["l"] == 100


def test_breakout_episode_boundaries_match_sb3():
    def summarize(env):
        steps = play_game(env, 0)
        ends = [index for index, step in enumerate(steps) if step[2][0]]
        return {
            "lives": [steps[index][3][0]["lives"] for index in ends],
            "info_keys": [set(steps[index][3][0]) for index in (0, *ends)],
            "filled_frames": [step[0][0].any((1, 2)).tolist() for index in ends for step in steps[index : index + 5]],
            "terminal_frames": [steps[index][3][0]["terminal_observation"].any((1, 2)).tolist() for index in ends],
            "frame_increment": steps[2][3][0]["frame_number"] - steps[1][3][0]["frame_number"],
            "dtypes": [array.dtype for array in steps[0][:3]],
            "reset_infos": env.unwrapped.reset_infos,
            "sampled_actions": [env.action_space.sample() for _ in range(9)],
        }

    assert summarize(NativeAtari(BREAKOUT, seed=0)) == summarize(make_sb3_env(BREAKOUT))


def test_final_info_counts_frames_exactly():
    env = NativeAtari(PONG, seed=0, max_num_frames_per_episode=10)
    for _ in range(2):
        first, _, last = (step[3][0] for step in play_game(env, 0))
        assert last["episode"]["l"] == 10
        assert [last[key] - first[key] for key in ("frame_number", "episode_frame_number")] == [6, 6]


def test_sticky_actions_serve_every_ball():
    env = NativeAtari("ALE/Breakout-v5", 4, seed=0, repeat_action_probability=0.5)
    env.reset()
    life_counts = sum(env.step(np.zeros(4, int))[2] for _ in range(200))
    assert life_counts.min() >= 7  # a life takes about 25 steps, so this includes the start of a second game


@pytest.mark.parametrize("frame_limit", [0, None, 2**40])
def test_unlimited_episode_length(frame_limit):
    env = NativeAtari(PONG, max_num_frames_per_episode=frame_limit)
    previous_reset_infos = env.reset_infos
    env.reset()
    assert not env.step(np.array([0]))[2][0] and env.reset_infos is not previous_reset_infos


def test_close_joins_threads_and_is_idempotent(tmp_path):
    def get_thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    previous_ids = get_thread_ids()
    env = NativeAtari(PONG, monitor_dir=tmp_path, render_mode="rgb_array")
    worker_ids = get_thread_ids() - previous_ids
    env.reset()
    env.step_async(np.array([0]))
    env.close()
    env.close()
    assert len(worker_ids) == 2 and not worker_ids & get_thread_ids()
    with pytest.raises(ValueError, match="close"):
        env.step(np.array([0]))


@pytest.mark.parametrize(
    ("method", "completes", "next_call"),
    [("send", False, "reset"), ("send", True, "close"), ("recv", False, "step"), ("recv", True, "reset")],
)
def test_recovery_after_interrupt(method, completes, next_call):
    def interrupt(*args):
        if completes:
            original(*args)
        raise KeyboardInterrupt

    with closing(NativeAtari(PONG, seed=0)) as env:
        env.reset()
        original = getattr(env._emulators[0], method)
        setattr(env._emulators[0], method, interrupt)
        with pytest.raises(KeyboardInterrupt):
            env.step(np.array([0]))
        if next_call == "step":
            _, _, dones, infos = env.step(np.array([0]))
            assert dones[0] and infos[0]["TimeLimit.truncated"]
        else:
            getattr(env, next_call)()
        assert env.pending_actions is None
        assert next_call == "close" or not env.step(np.array([0]))[2][0]


def test_render_matches_observations():
    np.random.seed(0)  # the source of an unseeded env's seeds. With a few, the ball overlaps the paddle's column.
    env, rng = NativeAtari("ALE/Pong-v5", 2, render_mode="rgb_array"), np.random.default_rng(0)  # sticky, and unseeded
    env.reset()
    for _ in range(150):
        frames = env.step(rng.integers(2, 4, size=2))[0][:, -1]
    for frame, image in zip(frames, env.get_images(), strict=True):
        paddle, rendered = np.flatnonzero(frame[14:77, 74] > 100), np.flatnonzero(image[35:192, 141, 1] > 150)
        assert abs(2.5 * paddle.mean() - rendered.mean()) < 3


def test_background_steps_match_replay_buffer():
    def train_model():
        settings = {"learning_starts": 20, "train_freq": 2, "buffer_size": 200, "exploration_final_eps": 0.5}
        return (
            FastDQN("SmallCnnPolicy", NativeAtari(PONG, 2), seed=0, **settings)
            .learn(100)
            .learn(100, reset_num_timesteps=False)
        )

    first = train_model()
    np.testing.assert_array_equal(first.policy.parameters_to_vector(), train_model().policy.parameters_to_vector())
    buffer, replayed = first.replay_buffer, NativeAtari(PONG, 2, seed=0)
    assert first.env.pending_actions is None and first._n_updates > 40
    np.testing.assert_array_equal(replayed.reset(), buffer.observations[0])
    for row in range(100):
        np.testing.assert_array_equal(replayed.step(buffer.actions[row])[0], buffer.next_observations[row])
    assert evaluate_policy(first, replayed, 2)[0] < -15


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NativeAtari("CartPole-v1"), "not an Atari game"),
        (lambda: NativeAtari(PONG, mode=1), "no argument 'mode'"),
        (lambda: NativeAtari(PONG, max_num_frames_per_episode=-1), "max_num_frames_per_episode"),
        (lambda: NativeAtari(PONG).step(np.array([6])), "one action in Discrete"),
        (lambda: NativeAtari(PONG).step(np.array([0])), "reset"),
        (lambda: NativeAtari(PONG).step_wait(), "step_async"),
    ],
)
def test_invalid_use_raises(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
