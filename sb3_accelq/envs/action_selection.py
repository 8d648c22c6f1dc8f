"""Greedy action selection for compiled loops."""

import numpy as np

from sb3_accelq.compilation import compiler


@compiler(inline=True)
def select_greedy_action(q_values: np.ndarray, uniform: float) -> int:
    """Select an action with the highest value, breaking ties uniformly at random.

    :param q_values: (n_actions,) values
    :param uniform: a sample from U(0, 1) that breaks ties
    :return: the action's index
    """
    best, tie_count = 0, 1
    for action in range(1, len(q_values)):
        if q_values[action] > q_values[best]:
            best, tie_count = action, 1
        elif q_values[action] == q_values[best]:
            tie_count += 1
    skip_count, selected = int(uniform * tie_count), best
    while skip_count:
        selected += 1
        skip_count -= q_values[selected] == q_values[best]
    return selected
