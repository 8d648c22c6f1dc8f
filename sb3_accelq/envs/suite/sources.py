"""Factories for the tasks that come from other packages. Optional packages are imported on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym
import numpy as np

if TYPE_CHECKING:
    from bsuite.environments import Environment

TORQUES = np.array([[-2.0], [0.0], [2.0]], np.float32)
FORCES = np.linspace([-4.0], [4.0], 9)


def make_unwrapped(env_id: str, **kwargs: Any) -> gym.Env:
    """Create a registered env without its wrappers. The suite's own id adds the time limit.

    :param env_id: a Gymnasium id
    :param kwargs: passed to `gym.make`
    :return: the unwrapped env
    """
    return gym.make(env_id, **kwargs).unwrapped


def make_pendulum(**kwargs: Any) -> gym.Env:
    """Create Pendulum with its torque discretized to `TORQUES`.

    :param kwargs: passed to `gym.make`
    :return: an env with a Discrete(3) action space
    """
    return _discretize_torque(make_unwrapped("Pendulum-v1", **kwargs))


def make_blackjack(**kwargs: Any) -> gym.Env:
    """Create Blackjack with a Dict observation space, because SB3 does not support Tuple spaces.

    :param kwargs: passed to `gym.make`
    :return: an env with the observation keys total, dealer and usable_ace
    """
    env, keys = make_unwrapped("Blackjack-v1", **kwargs), ("total", "dealer", "usable_ace")
    space = gym.spaces.Dict(dict(zip(keys, cast(gym.spaces.Tuple, env.observation_space), strict=True)))
    return gym.wrappers.TransformObservation(env, lambda obs: dict(zip(keys, obs, strict=True)), space)


class _MaskedTaxi(gym.Wrapper):
    def action_masks(self) -> np.ndarray:
        """Get the action mask of the current state.

        :return: (6,) booleans, true for legal actions
        """
        return self.get_wrapper_attr("action_mask")(self.get_wrapper_attr("s")).astype(bool)


def make_taxi(**kwargs: Any) -> gym.Env:
    """Create Taxi with an `action_masks` method.

    :param kwargs: passed to `gym.make`
    :return: the env
    """
    return _MaskedTaxi(make_unwrapped("Taxi-v4", **kwargs))


def make_minigrid(env_id: str, **kwargs: Any) -> gym.Env:
    """Create a MiniGrid env that observes only the agent's partial view.

    :param env_id: a MiniGrid id
    :param kwargs: passed to `gym.make`
    :return: an env with (7, 7, 3) observations
    """
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(make_unwrapped(env_id, **kwargs))


def make_minatar(game: str, **kwargs: Any) -> gym.Env:
    """Create a MinAtar game as its v1 id does, with sticky actions and the minimal action set.

    :param game: MinAtar's name of the game, such as "breakout"
    :param kwargs: passed to MinAtar's `BaseEnv`
    :return: an env with (10, 10, n_channels) observations
    """
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True, **kwargs)


def make_higher_lower(**kwargs: Any) -> gym.Env:
    """Create POPGym's HigherLower with the card counts in the observation, which makes it Markovian.

    :param kwargs: passed to `HigherLower`
    :return: an env with the observation keys obs and state
    """
    from popgym.core.observability import Observability
    from popgym.envs.higher_lower import HigherLower
    from popgym.wrappers import Markovian

    return Markovian(HigherLower(**kwargs), Observability.FULL_AND_PARTIAL)


def make_double_integrator(**kwargs: Any) -> gym.Env:
    """Create the double integrator with its force discretized to `FORCES`.

    :param kwargs: passed to `gym.make`
    :return: an env with a Discrete(9) action space
    """
    env = make_unwrapped("AccelQ/LQR-v0", max_action=FORCES.max(), **kwargs)
    return gym.wrappers.TransformAction(env, lambda action: FORCES[action], gym.spaces.Discrete(len(FORCES)))


def make_full_minigrid(env_id: str, **kwargs: Any) -> gym.Env:
    """Create a MiniGrid env that observes the full grid.

    :param env_id: a MiniGrid or BabyAI id
    :param kwargs: passed to `gym.make`
    :return: an env with (width, height, 3) observations
    """
    from minigrid.wrappers import FullyObsWrapper, ImgObsWrapper

    # The partial view is computed and discarded, so the smallest one is the fastest.
    return ImgObsWrapper(FullyObsWrapper(make_unwrapped(env_id, agent_view_size=3, **kwargs)))


def make_count_recall(**kwargs: Any) -> gym.Env:
    """Create POPGym's CountRecall with its Markov state as the observation.

    :param kwargs: passed to `CountRecall`
    :return: an env with the observation keys counts, query_counts and cards
    """
    from popgym.envs.count_recall import CountRecall

    env, keys = CountRecall(**kwargs), ("counts", "query_counts", "cards")
    space = gym.spaces.Dict(dict(zip(keys, env.state_space, strict=True)))
    return gym.wrappers.TransformObservation(env, lambda _: dict(zip(keys, env.get_state(), strict=True)), space)


def make_bandit(**kwargs: Any) -> gym.Env:
    """Create POPGym's MultiarmedBandit with 25-step episodes, and the payout probabilities as the observation.

    :param kwargs: passed to `MultiarmedBandit`
    :return: an env with (10,) observations
    """
    from popgym.envs.multiarmed_bandit import MultiarmedBandit

    env = MultiarmedBandit(episode_length=25, **kwargs)
    return gym.wrappers.TransformObservation(env, lambda _: env.get_state(), env.state_space)


def make_mine_sweeper(**kwargs: Any) -> gym.Env:
    """Create POPGym's MineSweeper with the hidden grid as the observation, and one action per square.

    :param kwargs: passed to `MineSweeper`
    :return: an env with a MultiDiscrete observation space and a Discrete(16) action space
    """
    from popgym.envs.minesweeper import MineSweeper

    game = MineSweeper(**kwargs)
    env: gym.Env = gym.wrappers.TransformObservation(game, lambda _: game.get_state().astype(int), game.state_space)
    space = gym.spaces.Discrete(len(game.state_space))
    return gym.wrappers.TransformAction(env, lambda action: divmod(int(action), game.dims[1]), space)


class _BsuiteEnv(gym.Env):
    """Adapts a bsuite env. bsuite takes seeds only in constructors, so a seeded reset creates a new instance."""

    def __init__(self, factory: Callable[[int], "Environment"], render_mode: None = None) -> None:
        self._factory, self._env = factory, factory(int(self.np_random.integers(2**31)))
        self.observation_space = gym.spaces.Box(0, 1, self._env.observation_spec().generate_value().squeeze().shape)
        self.action_space = gym.spaces.Discrete(self._env.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self._env = self._factory(int(self.np_random.integers(2**31)))
        return self._env.reset().observation.squeeze(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        time_step = self._env.step(int(action))
        return time_step.observation.squeeze(), float(time_step.reward), time_step.last(), False, {}


def make_noisy_catch(**kwargs: Any) -> gym.Env:
    """Create bsuite's Catch with Gaussian reward noise of standard deviation 0.3.

    :param kwargs: `render_mode`, which must be None
    :return: an env with (10, 5) observations
    """
    from bsuite.environments.catch import Catch
    from bsuite.utils.wrappers import RewardNoise

    return _BsuiteEnv(lambda seed: RewardNoise(Catch(seed=seed), 0.3, seed + 1), **kwargs)


def make_umbrella(**kwargs: Any) -> gym.Env:
    """Create bsuite's UmbrellaChain with 5 steps and 20 distractor features.

    :param kwargs: `render_mode`, which must be None
    :return: an env with (23,) observations
    """
    from bsuite.environments.umbrella_chain import UmbrellaChain

    return _BsuiteEnv(lambda seed: UmbrellaChain(5, 20, seed), **kwargs)


def make_popgym(name: str, **kwargs: Any) -> gym.Env:
    """Create a POPGym env with its partial observations. A continuous torque is discretized to `TORQUES`.

    :param name: a class in `popgym.envs`, such as "RepeatFirstEasy"
    :param kwargs: passed to that class
    :return: an env with a Discrete action space
    """
    import popgym.envs

    env = getattr(popgym.envs, name)(**kwargs)
    return env if isinstance(env.action_space, gym.spaces.Discrete) else _discretize_torque(env)


def _discretize_torque(env: gym.Env) -> gym.Env:
    return gym.wrappers.TransformAction(env, lambda action: TORQUES[action], gym.spaces.Discrete(len(TORQUES)))
