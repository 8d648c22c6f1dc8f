"""One interface for stepping an environment from Python and from Numba kernels.

A loop is written once in terms of `reset_env`, `step_env` and `stepper.observation`, and `run_loop` executes it either
compiled or interpreted. A compiled stepper consumes the environment's random generator exactly as the environment
does, so both produce the same transitions.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import MountainCarEnv
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sb3_accelq.compilation import compiled_form
from sb3_accelq.datasets.columns import read_flags
from sb3_accelq.envs import get_discrete_range, list_wrappers
from sb3_accelq.envs.arrays import parse_finite_array, parse_real_array
from sb3_accelq.envs.counterexamples import StarEnv, ThetaTwoThetaEnv
from sb3_accelq.envs.finite import FiniteMDPEnv
from sb3_accelq.envs.transition_table import TransitionTable, read_transition_table
from sb3_accelq.errors import DivergenceError

_TABULAR_ENVS = FrozenLakeEnv, CliffWalkingEnv, TaxiEnv, FiniteMDPEnv, StarEnv, ThetaTwoThetaEnv
_CAR_SPACES = (2,), gym.spaces.Discrete(3)
_CAR_CONSTANTS = "min_position", "max_position", "max_speed", "goal_position", "goal_velocity", "force", "gravity"
_DEFAULT_TIME_LIMIT = 10_000
# Importing rl_zoo3 replaces Gymnasium's class with a subclass; envs created before and after must both be recognized.
TimeLimit: Any = next(base for base in gym.wrappers.TimeLimit.__mro__ if base.__module__.startswith("gymnasium."))

RngAddresses = tuple[int, int] | None  # of a bit generator's `next_double` and state; None in an interpreted loop


class PythonStepper:
    """A stepper that calls the environment's own `reset` and `step`.

    :param env: an environment with Discrete actions
    :param encode: converts an observation to a float64 vector; None is `flatten_observation`
    """

    def __init__(self, env: gym.Env, encode: Callable[[object], np.ndarray] | None = None) -> None:
        self.env, self.encode = env, encode or (lambda value: flatten_observation(env.observation_space, value))
        self.first_action = get_discrete_range("action", env.action_space).start
        self.observation, self.elapsed_steps, self.time_limit = np.zeros(0), 0, get_time_limit(env)


class CompiledStepper(NamedTuple):
    """The state of a tabular environment or of the mountain car, for use in kernels.

    :param observation: (1,) state index, or the car's (2,) observation
    :param elapsed_steps: (1,) length of the current episode
    :param time_limit: maximum episode length
    :param n_actions: number of actions in `table`; 0 selects the mountain car
    :param table: the transition table
    :param initial_cdf: (n_states,) cumulative distribution of the initial state
    :param car_state: (2,) position and velocity, in float64
    :param car_constants: the values of the attributes in `_CAR_CONSTANTS`
    """

    observation: np.ndarray
    elapsed_steps: np.ndarray
    time_limit: int
    n_actions: int
    table: TransitionTable
    initial_cdf: np.ndarray
    car_state: np.ndarray
    car_constants: tuple[float, ...]


EnvStepper = PythonStepper | CompiledStepper


def get_time_limit(env: gym.Env) -> int:
    """Get the maximum episode length.

    :param env: the environment
    :return: the smallest limit of its `TimeLimit` wrappers, or 10,000 without one, so that every episode ends
    """
    limits = [wrapper._max_episode_steps for wrapper in list_wrappers(env) if isinstance(wrapper, TimeLimit)]
    return int(min(limits, default=_DEFAULT_TIME_LIMIT))


def flatten_observation(space: gym.Space, observation: object) -> np.ndarray:
    """Validate an observation and convert it to a float64 vector.

    :param space: the observation space
    :param observation: one observation
    :return: (1,) zero-based index for a Discrete space, otherwise (prod(space.shape),) values
    """
    array = parse_real_array("observation", observation)
    if isinstance(space, gym.spaces.Discrete):
        index = array.ravel() - space.start
        if index.size != 1 or not (0 <= index[0] < space.n and index[0].is_integer()):
            raise ValueError(f"observation must be in {space}, got {observation!r}")
        return index
    shape = space.shape or ()
    if array.shape != shape and array.squeeze().shape not in (np.empty(shape).squeeze().shape, (math.prod(shape),)):
        raise ValueError(f"observation must have shape {space.shape}, got {array.shape}")
    if not np.isfinite(array).all():
        raise DivergenceError(f"observation must be finite, got {observation!r}")
    return array.ravel()


def create_stepper(env: gym.Env) -> EnvStepper:
    """Create the fastest stepper that reproduces an environment's transitions.

    :param env: an environment with Discrete actions
    :return: a compiled stepper for a supported environment that no wrapper modifies, otherwise a `PythonStepper`
    """
    unwrapped: Any = env.unwrapped
    supported = TimeLimit, gym.wrappers.TimeLimit, OrderEnforcing, PassiveEnvChecker
    is_patched = {"step", "reset"} & vars(unwrapped).keys() or getattr(unwrapped, "fickle_passenger", False)
    if not is_patched and env.render_mode != "human" and all(type(each) in supported for each in list_wrappers(env)):
        timing = np.zeros(1, np.int64), get_time_limit(env)
        if type(unwrapped) in _TABULAR_ENVS:
            table, n_actions = read_transition_table(env), len(get_discrete_range("action", env.action_space))
            shape = (len(get_discrete_range("observation", env.observation_space)),)
            cdf = np.cumsum(parse_finite_array("initial_state_distrib", unwrapped.initial_state_distrib, shape))
            return CompiledStepper(np.zeros(1), *timing, n_actions, table, cdf, np.zeros(2), (0.0,) * 7)
        if type(unwrapped) is MountainCarEnv and (env.observation_space.shape, env.action_space) == _CAR_SPACES:
            constants = tuple(float(getattr(unwrapped, name)) for name in _CAR_CONSTANTS)
            table = TransitionTable(*(np.zeros(0, dtype) for dtype in (np.int64, float, np.int64, float, bool)))
            return CompiledStepper(np.zeros(2), *timing, 0, table, np.zeros(0), np.zeros(2), constants)
    return PythonStepper(env)


def run_loop(loop: Any, stepper: EnvStepper, rng: np.random.Generator, *arguments: object) -> Any:
    """Call `loop(stepper, rng_addresses, *arguments)`, compiled if `stepper` is, and interpreted otherwise.

    :param loop: a Numba dispatcher
    :param stepper: the environment's stepper
    :param rng: the environment's `np_random`
    :param arguments: the loop's other arguments
    :return: the loop's result
    """
    if isinstance(stepper, PythonStepper):
        return loop.py_func(stepper, None, *arguments)
    # Numba runs Python code to unbox a Generator, and a KeyboardInterrupt there is a segmentation fault.
    capi = rng.bit_generator.ctypes
    return loop(stepper, (ctypes.cast(capi.next_double, ctypes.c_void_p).value, capi.state_address), *arguments)


def reset_env(stepper: Any, rng: RngAddresses) -> None:
    """Start an episode and set `stepper.observation`.

    :param stepper: a `PythonStepper` in interpreted code, or a `CompiledStepper` in a kernel
    :param rng: the value that `run_loop` passed to the loop
    """
    stepper.observation, stepper.elapsed_steps = stepper.encode(stepper.env.reset()[0]), 0


def step_env(stepper: Any, rng: RngAddresses, action: int) -> tuple[float, bool, bool]:
    """Take one step and set `stepper.observation`.

    :param stepper: a `PythonStepper` in interpreted code, or a `CompiledStepper` in a kernel
    :param rng: the value that `run_loop` passed to the loop
    :param action: zero-based action index
    :return: the reward, terminated, and done (terminated or truncated)
    """
    observation, reward, terminated, truncated, _ = stepper.env.step(int(action) + stepper.first_action)
    rewards = parse_real_array("reward", reward)
    if rewards.size != 1:
        raise ValueError(f"the reward from env.step must be a scalar, got {reward!r}")
    if not math.isfinite(rewards.item()):
        raise DivergenceError(f"the reward from env.step must be finite, got {reward}")
    terminated, truncated = _parse_bool("terminated", terminated), _parse_bool("truncated", truncated)
    stepper.observation = stepper.encode(observation)
    stepper.elapsed_steps += 1
    return rewards.item(), terminated, terminated or truncated or stepper.elapsed_steps >= stepper.time_limit


def _parse_bool(name: str, value: object) -> bool:
    return bool(value if isinstance(value, bool | np.bool_) else read_flags(f"{name} from env.step", [value])[0])


@cast(Any, intrinsic)
def _sample_uniform(typing_context: object, rng: types.Type) -> tuple[object, Callable[..., ir.Value]]:
    """Compile `Generator.random()`, given `RngAddresses`."""

    def generate_code(context: object, builder: ir.IRBuilder, signature: object, arguments: list[ir.Value]) -> ir.Value:
        address, state = (builder.extract_value(arguments[0], index) for index in range(2))
        function_type = ir.FunctionType(ir.DoubleType(), [state.type])
        return builder.call(builder.inttoptr(address, function_type.as_pointer()), [state])

    return types.float64(rng), generate_code


# Numba requires an overload and its implementation to have identical signatures, including the annotations.
@compiled_form(reset_env)
def _overload_reset_env(stepper: CompiledStepper, rng: RngAddresses) -> Callable[..., None]:
    def reset_compiled_env(stepper: CompiledStepper, rng: RngAddresses) -> None:
        stepper.elapsed_steps[0] = 0
        if stepper.n_actions:
            state = np.searchsorted(stepper.initial_cdf, _sample_uniform(rng), side="right")
            stepper.observation[0] = min(state, len(stepper.initial_cdf) - 1)
        else:
            stepper.car_state[0], stepper.car_state[1] = -0.6 + (0.6 - 0.4) * _sample_uniform(rng), 0.0
            stepper.observation[0], stepper.observation[1] = np.float32(stepper.car_state[0]), 0.0

    return reset_compiled_env


@compiled_form(step_env)
def _overload_step_env(stepper: CompiledStepper, rng: RngAddresses, action: int) -> Callable[..., object]:
    def step_compiled_env(stepper: CompiledStepper, rng: RngAddresses, action: int) -> tuple[float, bool, bool]:
        if stepper.n_actions:
            table, pair = stepper.table, int(stepper.observation[0]) * stepper.n_actions + action
            entry, uniform = table.offsets[pair], _sample_uniform(rng)
            while entry < table.offsets[pair + 1] - 1 and uniform >= table.probability[entry]:
                uniform -= table.probability[entry]
                entry += 1
            stepper.observation[0] = table.next_state[entry]
            reward, terminated = table.reward[entry], table.terminated[entry]
        else:
            min_position, max_position, max_speed, goal_position, goal_velocity, force, gravity = stepper.car_constants
            position, velocity = stepper.car_state[0], stepper.car_state[1]
            velocity += (action - 1) * force - math.cos(3 * position) * gravity
            velocity = min(max(velocity, -max_speed), max_speed)
            position = min(max(position + velocity, min_position), max_position)
            if position == min_position and velocity < 0:
                velocity = 0.0
            stepper.car_state[0], stepper.car_state[1] = position, velocity
            stepper.observation[0], stepper.observation[1] = np.float32(position), np.float32(velocity)
            reward, terminated = -1.0, position >= goal_position and velocity >= goal_velocity
        stepper.elapsed_steps[0] += 1
        return reward, terminated, terminated or stepper.elapsed_steps[0] >= stepper.time_limit

    return step_compiled_env
