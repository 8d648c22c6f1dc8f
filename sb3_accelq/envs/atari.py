"""A VecEnv of Atari games that run on ale-py's worker threads."""

import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn, tile_images

from sb3_accelq import checks
from sb3_accelq.cores import count_usable_cores

FRAME_SKIP = 4
_ATARI_ENV_DEFAULTS = {"repeat_action_probability": 0.25, "full_action_space": False, "max_num_frames_per_episode": 0}
GAME_OPTIONS = tuple(_ATARI_ENV_DEFAULTS)
_FIRE = 1
_INFO_KEYS = ("lives", "episode_frame_number", "frame_number")
_MAX_FRAME_LIMIT = 2**31 - 2  # ale-py adds 1 to the limit, in an int32
_RENDER_OPTIONS: dict[str, Any] = {"stack_num": 1, "grayscale": False, "img_height": 210, "img_width": 160}


def has_native_form(env_id: str) -> bool:
    """Check whether ``NativeAtari`` supports an env.

    :param env_id: id of a registered Gymnasium env
    :return: True for an unwrapped ale-py game with RGB observations and no options beyond ``GAME_OPTIONS``
    """
    spec = gym.spec(env_id)
    has_known_options = spec.kwargs.keys() <= {"game", "obs_type", "frameskip", *GAME_OPTIONS}
    is_rgb, is_wrapped = spec.kwargs.get("obs_type", "rgb") == "rgb", spec.max_episode_steps or spec.additional_wrappers
    return spec.entry_point == "ale_py.env:AtariEnv" and has_known_options and is_rgb and not is_wrapped


class NativeAtari(VecEnv):
    """Replace ``VecFrameStack(make_atari_env(env_id, n_envs), frame_stack)`` with ale-py's vector env.

    Observations have shape (n_envs, frame_stack, 84, 84). Rewards are clipped to their sign, and a lost life ends an
    episode. ``info["episode"]`` holds the unclipped score of a complete game. Steps run in the background, so that
    ``FastDQN`` and its subclasses train in the meantime.

    :param env_id: id of an ale-py game, such as "PongNoFrameskip-v4"
    :param n_envs: number of parallel games
    :param seed: seed of the first game. Game ``i`` uses ``seed + i``.
    :param frame_stack: number of frames in an observation
    :param monitor_dir: directory for one Monitor log of all games, or None for no log
    :param render_mode: None, "human" or "rgb_array"
    :param game_options: ale-py's ``repeat_action_probability``, ``full_action_space`` and
        ``max_num_frames_per_episode``, for which 0 or None means no limit. They override those of ``env_id``.
    """

    def __init__(
        self,
        env_id: str,
        n_envs: int = 1,
        seed: int | None = None,
        frame_stack: int = 4,
        monitor_dir: str | Path | None = None,
        render_mode: str | None = None,
        **game_options: float | None,
    ) -> None:
        if not has_native_form(env_id):
            raise ValueError(f"env_id={env_id!r} is not an Atari game with RGB observations and no wrappers")
        if unknown := game_options.keys() - set(GAME_OPTIONS):
            raise TypeError(f"NativeAtari has no argument {min(unknown)!r}. It takes {', '.join(GAME_OPTIONS)}.")
        if render_mode not in (None, "human", "rgb_array"):
            raise ValueError(f"render_mode must be None, 'human' or 'rgb_array', got {render_mode!r}")
        self.spec, self.render_mode = gym.spec(env_id), render_mode
        n_envs = checks.parse_int("n_envs", n_envs, 1)
        options = {key: self.spec.kwargs.get(key, value) for key, value in _ATARI_ENV_DEFAULTS.items()} | game_options
        frame_limit = checks.parse_int("max_num_frames_per_episode", options["max_num_frames_per_episode"] or 0, 0)
        self._emulator_options: dict[str, Any] = options | {
            "game": self.spec.kwargs["game"],
            "num_envs": n_envs,
            "num_threads": min(n_envs, th.get_num_threads(), count_usable_cores()),
            "stack_num": checks.parse_int("frame_stack", frame_stack, 1),
            "max_num_frames_per_episode": min(frame_limit or _MAX_FRAME_LIMIT, _MAX_FRAME_LIMIT),
            "frameskip": FRAME_SKIP,
            "reward_clipping": False,
            "autoreset_mode": "SameStep",
        }
        self._emulators: list[AtariVectorEnv] = []
        emulator = self._start_emulators()
        self._renderer = _Renderer(render_mode == "human") if render_mode else None
        super().__init__(n_envs, emulator.single_observation_space, emulator.single_action_space)
        self.metadata["render_fps"] = _Renderer.metadata["render_fps"]
        self.pending_actions: np.ndarray | None = None
        action_set = [action.value for action in emulator.ale.get_action_set()]
        self._action_indices, self._has_fire = np.arange(len(action_set)), _FIRE in action_set
        # ale-py presses FIRE for one frame at a game's start, and not after a lost life. Sticky actions can drop it.
        self._game_fire_steps, self._life_fire_steps = (2, 2) if options["repeat_action_probability"] else (0, 1)
        self._scores, self._game_frames, self._episode_steps, self._fire_steps = np.zeros((4, n_envs), np.int64)
        self._observations: np.ndarray | None = None
        # True during each call to ale-py. After an interrupt there, it is unknown whether a receive would block.
        self._needs_restart = False
        self._start_time, self._results_writer = time.time(), None
        if monitor_dir is not None:
            header: dict[str, float | str] = {"t_start": self._start_time, "env_id": env_id}
            self._results_writer = ResultsWriter(str(Path(monitor_dir, "0")), header)
        self.seed(seed)
        self.action_space.seed(seed)

    def reset(self) -> np.ndarray:
        """Start a new game in each env, with the seeds of the last ``seed()`` call if they are still unused.

        :return: observations of shape (n_envs, frame_stack, 84, 84)
        """
        self._finish_pending_step()
        if self._needs_restart:
            self._start_emulators()
            if self._seeds[0] is None:  # the rendering emulator needs the same seeds
                self.seed()
        self._needs_restart, self.pending_actions = True, None
        seeds = np.array([-1 if seed is None else seed % 2**31 for seed in self._seeds])
        observations, self._emulator_info = self._emulators[0].reset(seed=seeds)
        if self._renderer:
            self._renderer.draw_frames(self._emulators[1].reset(seed=seeds)[0])
        self._reset_seeds()
        self._reset_options()
        self._scores[:] = self._game_frames[:] = self._episode_steps[:] = 0
        self._fire_steps[:] = self._game_fire_steps
        self.reset_infos = [self._get_reset_info(index) for index in range(self.num_envs)]
        self._observations, self._needs_restart = observations, False
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        """Start a step in the background. Passing the array ``pending_actions`` again has no effect.

        :param actions: action indices of shape (n_envs,)
        """
        if actions is self.pending_actions:
            return
        flat_actions = np.asarray(actions).reshape(-1)
        if flat_actions.shape != (self.num_envs,) or not np.isin(flat_actions, self._action_indices).all():
            raise ValueError(f"Each of the {self.num_envs} envs needs one action in {self.action_space}, got {actions}")
        if self._observations is None:
            raise ValueError("Call reset() before the first step, and after close()")
        self._finish_pending_step()
        if not self._needs_restart:
            must_fire = (self._episode_steps < self._fire_steps) & self._has_fire
            self._sent_actions = np.where(must_fire, _FIRE, flat_actions).astype(np.int64)
            self._needs_restart = True
            self._emulators[0].send(self._sent_actions)
            self.pending_actions, self._needs_restart = np.asarray(actions), False
        self.pending_actions = np.asarray(actions)

    def step_wait(self) -> VecEnvStepReturn:
        """Wait for the pending step. If the previous call was interrupted, truncate all episodes and start new games.

        :return: observations (n_envs, frame_stack, 84, 84), rewards (n_envs,), dones (n_envs,) and one info per env
        """
        if self.pending_actions is None or self._observations is None:  # ale-py would block indefinitely
            raise ValueError("step_wait() requires a preceding step_async()")
        if self._needs_restart:
            infos = [{"TimeLimit.truncated": True, "terminal_observation": obs.copy()} for obs in self._observations]
            return self.reset(), np.zeros(self.num_envs, np.float32), np.ones(self.num_envs, bool), infos
        self._needs_restart, self.pending_actions = True, None
        observations, rewards, terminated, truncated, info = self._emulators[0].recv()
        if self._renderer:
            self._renderer.draw_frames(self._emulators[1].step(self._sent_actions)[0])
        previous_info, self._emulator_info = self._emulator_info, info
        game_over = terminated | truncated
        dones = game_over | ((info["lives"] > 0) & (info["lives"] < previous_info["lives"]))
        self._scores += rewards
        self._episode_steps += 1
        # ale-py keeps the frames of the previous life in the stack.
        for index in np.flatnonzero(self._episode_steps < observations.shape[1] - 1):
            stack = info["final_obs"][index] if game_over[index] else observations[index]
            stack[: -1 - self._episode_steps[index]] = 0
        columns = [info[key].tolist() for key in _INFO_KEYS] + [(truncated & ~terminated).tolist()]
        infos = [
            dict(zip((*_INFO_KEYS, "TimeLimit.truncated"), row, strict=True)) for row in zip(*columns, strict=True)
        ]
        for index in np.flatnonzero(dones):
            infos[index]["terminal_observation"] = (info["final_obs"] if game_over[index] else observations)[
                index
            ].copy()
            if game_over[index]:
                infos[index] |= self._end_game(index, previous_info, terminated[index])
            observations[index, :-1] = self._episode_steps[index] = 0
            self._fire_steps[index] = self._game_fire_steps if game_over[index] else self._life_fire_steps
            self.reset_infos[index] = self._get_reset_info(index)
        self._game_frames += FRAME_SKIP * ~game_over
        self._observations, self._needs_restart = observations, False
        return observations, np.sign(rewards).astype(np.float32), dones, infos

    def close(self) -> None:
        """Join the worker threads, and close the log and the window. A second call has no effect."""
        self._finish_pending_step()
        self._needs_restart, self._observations, self.pending_actions = True, None, None
        self._stop_emulators()
        if self._results_writer:
            self._results_writer.close()
            self._results_writer = None
        if self._renderer and self._renderer.window:
            self._renderer.window.close()

    def get_images(self) -> list[np.ndarray | None]:
        """Return the current frame of each game.

        :return: one RGB image of shape (210, 160, 3) per env, or None per env without a ``render_mode``
        """
        return list(self._renderer.images) if self._renderer else [None] * self.num_envs

    def render(self, mode: str | None = None) -> np.ndarray | None:
        """Render all games as one tiled image.

        :param mode: the render mode, which defaults to ``render_mode``
        :return: the RGB image in "rgb_array" mode, otherwise None
        """
        return None if self.render_mode == "human" else super().render(mode)  # each step updates the window

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of this VecEnv, which all games share.

        :param attr_name: name of the attribute
        :param indices: indices of the envs
        :return: the value, once per index
        """
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Raise ``AttributeError``, because the games are not Python objects.

        :param attr_name: name of the attribute
        :param value: ignored
        :param indices: ignored
        """
        raise AttributeError(f"NativeAtari has no Python envs to set {attr_name} on: use SB3's make_atari_env")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Raise ``AttributeError``, because the games are not Python objects.

        :param method_name: name of the method
        :param args: ignored
        :param indices: ignored
        :param kwargs: ignored
        """
        raise AttributeError(f"NativeAtari has no Python envs to call {method_name} on: use SB3's make_atari_env")

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """Report ``Monitor`` as the only wrapper, so that SB3 evaluates with the scores in ``info["episode"]``.

        :param wrapper_class: the Gymnasium wrapper to look for
        :param indices: indices of the envs
        :return: one boolean per index
        """
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _start_emulators(self) -> AtariVectorEnv:
        """ale-py's vector env cannot render, so a second one replays the same seeds and actions in RGB."""
        self._stop_emulators()
        for overrides in [{}, _RENDER_OPTIONS] if self.render_mode else [{}]:
            self._emulators.append(AtariVectorEnv(**self._emulator_options | overrides))
        return self._emulators[0]

    def _stop_emulators(self) -> None:
        # Only the destructor of `ale` joins the threads, and a traceback may still reference its Python wrapper.
        while self._emulators:
            del self._emulators.pop().ale

    def _finish_pending_step(self) -> None:
        if self.pending_actions is not None and not self._needs_restart:
            self.step_wait()

    def _get_reset_info(self, index: int | np.intp) -> dict[str, Any]:
        """SB3's FireResetEnv discards the info."""
        return {} if self._has_fire else {key: int(self._emulator_info[key][index]) for key in _INFO_KEYS}

    def _end_game(self, index: np.intp, previous_info: dict[str, np.ndarray], terminated: bool) -> dict[str, Any]:
        """Log the game and reconstruct its final info. ale-py's info already describes the next game."""
        lives, episode_frame, frame = (int(previous_info[key][index]) for key in _INFO_KEYS)
        final_frame = self._emulator_info["frame_number"][index] - self._emulator_info["episode_frame_number"][index]
        frame_count = int(np.clip(final_frame - frame, 1, FRAME_SKIP))
        # As in SB3's Monitor under the Atari wrappers, the length is in frames.
        length, seconds = int(self._game_frames[index]) + frame_count, round(time.time() - self._start_time, 6)
        episode = {"r": float(self._scores[index]), "l": length, "t": seconds}
        self._scores[index] = self._game_frames[index] = 0
        if self._results_writer:
            self._results_writer.write_row(episode)
        values = 0 if terminated else lives, episode_frame + frame_count, frame + frame_count
        return dict(zip(_INFO_KEYS, values, strict=True), episode=episode)


class _Renderer(gym.Env):
    """The latest RGB frames, as an env for Gymnasium's HumanRendering window."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, has_window: bool) -> None:
        self.window: gym.Env | None = gym.wrappers.HumanRendering(self) if has_window else None

    def draw_frames(self, observations: np.ndarray) -> None:
        self.images = observations[:, 0]
        if self.window:
            self.window.step(None)

    def step(self, action: None) -> tuple[None, float, bool, bool, dict[str, Any]]:
        return None, 0.0, False, False, {}

    def render(self) -> Any:
        return tile_images(list(self.images))
