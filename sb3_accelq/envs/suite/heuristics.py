"""The reference policies, whose mean returns define a normalized score of 1.

Each maps an unwrapped env and its observation to an action. Keyword defaults were selected by grid search.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from sb3_accelq.envs.suite import autoscaler, fishery, puddle_world
from sb3_accelq.envs.work import battery, heating, inventory, maintenance, queues

if TYPE_CHECKING:
    from minigrid.minigrid_env import MiniGridEnv

Policy = Callable[[Any, Any], int]  # the env and observation types depend on the task


def _control_pendulum(env: gym.Env, obs: np.ndarray, balance_angle: float = 0.5, damping: float = 0.25) -> int:
    """Swing up by energy shaping, and switch to bang-bang PD control within `balance_angle` of upright."""
    cos, sin, velocity = obs
    if cos > math.cos(balance_angle):
        return 2 if math.atan2(sin, cos) + damping * velocity < 0 else 0
    return 2 if velocity * (1 - cos - velocity**2 / 30) > 0 else 0


def _play_blackjack(env: gym.Env, obs: dict[str, int]) -> int:
    """Follow basic strategy, which is optimal for this env."""
    dealer = obs["dealer"]
    if obs["usable_ace"]:
        return int(obs["total"] < (18 if 2 <= dealer <= 8 else 19))
    return int(obs["total"] < (12 if 4 <= dealer <= 6 else 13 if dealer in (2, 3) else 17))


def _play_higher_lower(env: gym.Env, obs: dict[str, np.ndarray]) -> int:
    """Select the direction with more remaining cards, which is optimal."""
    remaining, card = 1 - obs["state"], obs["obs"]
    return int(remaining[:card].sum() > remaining[card + 1 :].sum())


def _follow_shortest_path(env: "MiniGridEnv", obs: np.ndarray, faces_object: bool = False) -> int:
    """Run breadth-first search on the full grid, which has at most one key and one door.

    The search ends on the goal cell or, with `faces_object`, in front of the only object.
    """
    cells = {(x, y): env.grid.get(x, y) for x in range(env.width) for y in range(env.height)}
    cell_types = {xy: cell.type for xy, cell in cells.items() if cell and not getattr(cell, "is_open", False)}
    start = (*env.agent_pos, env.agent_dir, env.carrying is not None, False)
    frontier: deque[tuple] = deque([(start, None)])
    visited = {start}
    while True:
        (x, y, direction, has_key, is_open), first_action = frontier.popleft()
        if cell_types.get((x, y)) == "goal":
            return int(first_action)
        front = x + (1, 0, -1, 0)[direction], y + (0, 1, 0, -1)[direction]
        cell_type = cell_types.get(front)
        if faces_object and cell_type not in (None, "wall"):
            return int(env.actions.done if first_action is None else first_action)
        passable = cell_type in (None, "goal") or (cell_type == "key" and has_key) or (cell_type == "door" and is_open)
        successors = {
            env.actions.left: (x, y, (direction - 1) % 4, has_key, is_open),
            env.actions.right: (x, y, (direction + 1) % 4, has_key, is_open),
            env.actions.forward: (*(front if passable else (x, y)), direction, has_key, is_open),
            env.actions.pickup: (x, y, direction, has_key or cell_type == "key", is_open),
            env.actions.toggle: (x, y, direction, has_key, is_open or (cell_type == "door" and has_key)),
        }
        for action, state in successors.items():
            if state not in visited:
                visited.add(state)
                frontier.append((state, action if first_action is None else first_action))


def _play_breakout(env: gym.Env, obs: np.ndarray) -> int:
    """Move the paddle to the ball's extrapolated column."""
    (_, paddle), (row, column), (last_row, last_column) = (np.argwhere(obs[..., channel])[0] for channel in range(3))
    velocity = column - last_column or (1 if column == 0 else -1)
    unreflected_column = (column + velocity * (8 - row if row >= last_row else row)) % 20
    target = min(unreflected_column, 19 - unreflected_column)
    return 0 if target == paddle else 1 if target < paddle else 2


def _play_space_invaders(env: gym.Env, obs: np.ndarray, dodge_distance: int = 7) -> int:
    """Dodge bullets within `dodge_distance` rows. Otherwise move below the nearest alien and fire."""
    cannon, aliens = obs[9, :, 0].argmax(), np.flatnonzero(obs[..., 1].any(0))
    has_bullet = np.any(obs[9 - dodge_distance : 9, :, 5], axis=0)
    if has_bullet[cannon]:
        return 1 if cannon > aliens.mean() or cannon == 9 else 2
    direction = np.sign(aliens[np.abs(aliens - cannon).argmin()] - cannon)
    return 3 if direction == 0 or has_bullet[cannon + direction] else 1 if direction < 0 else 2


def _schedule_maintenance(env: gym.Env, obs: int, wear_threshold: int = 5) -> int:
    return maintenance.SERVICE if obs >= wear_threshold else maintenance.RUN


def _reorder_stock(env: gym.Env, obs: np.ndarray, reorder_days: float = 2.75, target_days: float = 5.0) -> int:
    """Follow an (s, S) policy, with both levels in days of forecast demand."""
    stock, arriving, forecast = obs
    if stock + arriving >= reorder_days * forecast:
        return 0
    return min(round((target_days * forecast - stock - arriving) / inventory.PALLET_SIZE), inventory.MAX_PALLETS)


def _control_heating(env: gym.Env, obs: np.ndarray, start: float = 1.0, stop: float = 16.5, lead: float = 0.1) -> int:
    """Apply PD control between the hours `start` and `stop`. `lead` is the gain on the net heat flow."""
    room, radiator, outside, hour = obs
    error = heating.SETPOINT - room - lead * (radiator - room - (room - outside))
    return min(max(round(1 + 2 * error), 0), 2) if start <= hour < stop else 0


def _select_queue(env: gym.Env, obs: dict[str, np.ndarray], current_tool_weight: float = 3.0) -> int:
    """Follow the c-mu rule, with extra weight on the queue that needs no tool change."""
    priorities = np.multiply(queues.HOLDING_COSTS, queues.SERVICE_PROBABILITIES) * (obs["lengths"] > 0)
    priorities[obs["tool"]] *= current_tool_weight
    return int(priorities.argmax()) if priorities.any() else queues.WAIT


def _trade_energy(env: gym.Env, obs: dict[str, np.ndarray], buy_price: float = 70.0, sell_price: float = 85.0) -> int:
    (price,) = obs["price"]
    return battery.CHARGE if price < buy_price else battery.DISCHARGE if price > sell_price else battery.HOLD


def _walk_along_cliff(env: gym.Env, obs: int) -> int:
    """Move up from the start, right along the cliff, and down to the goal, which is optimal."""
    return 0 if obs == 36 else 2 if obs == 35 else 1


def _catch_ball(env: gym.Env, obs: np.ndarray) -> int:
    (_, ball), (_, paddle) = np.argwhere(obs)
    return 1 + int(np.sign(ball - paddle))


@cache
def _solve_puddle_world() -> np.ndarray:
    """Run value iteration on a lattice with spacing 0.01, and return the (101, 101) greedy actions."""
    from scipy.ndimage import gaussian_filter

    indices = np.moveaxis(np.indices((101, 101)), 0, -1)
    successors = (indices[:, :, None] + (100 * puddle_world.MOVES).round().astype(int)).clip(0, 100)
    step_costs = puddle_world.compute_step_cost(indices / 100)
    is_nonterminal, costs = indices.sum(-1) < 100 * puddle_world.GOAL_SUM, np.zeros((101, 101, 4))
    for _ in range(80):
        expected = gaussian_filter(step_costs + is_nonterminal * costs.min(-1), 100 * puddle_world.NOISE_STD)
        costs = expected[successors[..., 0], successors[..., 1]]
    return costs.argmin(-1)


def _avoid_puddles(env: gym.Env, obs: np.ndarray) -> int:
    return int(_solve_puddle_world()[round(100 * obs[0]), round(100 * obs[1])])


def _harvest_fish(env: gym.Env, obs: np.ndarray, escapement: float = 33_000.0, elasticity: float = 0.5) -> int:
    """Harvest down to `escapement` tonnes, and further when the price is high."""
    biomass, price = obs
    fraction = 1 - escapement * (price / fishery.MEAN_PRICE) ** -elasticity / biomass
    return int(np.abs(np.subtract(fishery.HARVEST_FRACTIONS, fraction)).argmin())


def _scale_servers(env: gym.Env, obs: np.ndarray, gain: float = 0.15, low: float = 0.0, high: float = 1.5) -> int:
    """Keep between `low` and `high` spare servers, where the load includes `gain` times the backlog."""
    backlog, n_servers, arrival_rate = obs
    n_spare = n_servers - (arrival_rate + gain * backlog) / autoscaler.SERVER_CAPACITY
    return 2 if n_spare < low else 0 if n_spare > high else 1


HEURISTICS: dict[str, Policy] = {
    "Pendulum": _control_pendulum,
    "Blackjack": _play_blackjack,
    "HigherLower": _play_higher_lower,
    "DoorKey": _follow_shortest_path,
    "LavaGap": _follow_shortest_path,
    "Breakout": _play_breakout,
    "SpaceInvaders": _play_space_invaders,
    "Maintenance": _schedule_maintenance,
    "Inventory": _reorder_stock,
    "Heating": _control_heating,
    "Queues": _select_queue,
    "Battery": _trade_energy,
    "CliffWalking": _walk_along_cliff,
    "NoisyCatch": _catch_ball,
    "Umbrella": lambda env, obs: int(obs[0]),
    "CountRecall": lambda env, obs: int(env.counts[env.query]),
    "Bandit": lambda env, obs: int(obs.argmax()),
    "MineSweeper": lambda env, obs: int(obs.argmin()),  # 0 is a clear square that has not been selected
    "EmptyRoom": _follow_shortest_path,
    "GoToObject": partial(_follow_shortest_path, faces_object=True),
    "PuddleWorld": _avoid_puddles,
    "Fishery": _harvest_fish,
    "Autoscaler": _scale_servers,
}
