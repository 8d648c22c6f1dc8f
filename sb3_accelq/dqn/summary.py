"""A few lines about how a run went."""

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_accelq.dqn.networks.history import HISTORY_KEY
from sb3_accelq.spaces.tree import get_leaves

DOMINANT_FRACTION = 0.9
MAX_RECENT_ROWS, MAX_LISTED_FEATURES, MAX_EPISODES = 5000, 5, 20


def summarize_run(episode_returns: list[float], buffer: ReplayBuffer, step_count: int, update_count: int) -> str:
    """Describe a finished `learn` call, with any sign of trouble.

    :param episode_returns: those of the episodes that ended during the call, in order
    :param buffer: the replay buffer
    :param step_count: env steps of the call, summed over all envs
    :param update_count: its gradient steps
    :return: the lines
    """
    lines = [f"Trained for {step_count:,} env steps, with {update_count:,} gradient steps."]
    if count := min(max(len(episode_returns) // 5, 1), len(episode_returns) // 2, MAX_EPISODES):
        first, last = np.mean(episode_returns[:count]), np.mean(episode_returns[-count:])
        lines.append(f"Mean return while exploring: {first:.4g} in the first {count} episodes, {last:.4g} in the last.")
        lines += ["Warning: the return did not improve."] * bool(last <= first)
    else:
        lines.append(f"Warning: {len(episode_returns)} episodes ended. The env may need a TimeLimit or a Monitor.")
    lines += ["Warning: no gradient step was taken. Run for longer than learning_starts."] * (not update_count)
    if size := buffer.size():
        recent_count = max(min(step_count // buffer.n_envs // 5, size, MAX_RECENT_ROWS), 1)
        lines += _find_dominant_action(buffer.actions[np.arange(buffer.pos - recent_count, buffer.pos) % size])
        if np.ptp(rewards := buffer.rewards[:size]) == 0:
            lines.append(f"Note: every reward was {rewards.flat[0]:g}, so only the end of an episode can rank actions.")
        lines += _find_constant_features(buffer.observations, size)
    return "\n".join(lines)


def _find_dominant_action(actions: np.ndarray) -> list[str]:
    values, counts = np.unique(actions.reshape(-1, actions.shape[-1]), axis=0, return_counts=True)
    if (fraction := counts.max() / counts.sum()) < DOMINANT_FRACTION or counts.sum() < 100:
        return []
    return [f"Warning: action {values[counts.argmax()].squeeze()} was taken in {fraction:.0%} of the latest steps."]


def _find_constant_features(observations: object, size: int) -> list[str]:
    names = []
    for key, leaf in get_leaves(observations).items():
        if len(leaf.shape) <= 3 and key != HISTORY_KEY:  # constant pixels and cells are normal
            values = np.asarray(leaf[:size]).reshape(size * leaf.shape[1], -1)
            prefix = "obs" if key is None else f"obs[{key!r}]"
            names += [f"{prefix}[{index}]" for index in np.flatnonzero(values.min(0) == values.max(0))]
    more = f" and {len(names) - MAX_LISTED_FEATURES} more" * (len(names) > MAX_LISTED_FEATURES)
    return [f"Warning: {', '.join(names[:MAX_LISTED_FEATURES])}{more} never varied."] * bool(names)
