"""The inputs of a recurrent policy along the episodes of a log."""

from operator import itemgetter

import numpy as np

from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.dqn.networks.history import HISTORY_KEY, HistoryEncoder
from sb3_accelq.dqn.offline.reading import find_consecutive_rows
from sb3_accelq.replay.buffer import check_available_memory
from sb3_accelq.spaces.tree import map_leaves


def attach_history(data: Transitions, encoder: HistoryEncoder) -> Transitions:
    """Run the recurrence over each run of consecutive rows, as over an episode.

    :param data: the transitions, in order
    :param encoder: the policy's encoder
    :return: the transitions, with both observations in `encoder.input_space`
    """
    is_consecutive = find_consecutive_rows(data)
    if not is_consecutive.any() and not data.terminated.all():
        raise ValueError("RecurrentPolicy needs the steps of each episode in order, but no row continues the previous")
    check_available_memory(len(is_consecutive), 2 * 4 * encoder.state_size)
    features, next_features = np.empty((2, len(is_consecutive), encoder.state_size), np.float32)
    rows = np.flatnonzero(np.append(True, ~is_consecutive[:-1]))  # one step of every unfinished episode
    inputs, stack = encoder.observe(
        map_leaves(itemgetter(rows), data.observations), encoder.read_state(None, None, len(rows))
    )
    features[rows] = inputs[HISTORY_KEY]
    while len(rows):
        state = encoder.advance(stack, data.actions[rows])
        inputs, stack = encoder.observe(map_leaves(itemgetter(rows), data.next_observations), state)
        next_features[rows], continues = inputs[HISTORY_KEY], is_consecutive[rows]
        rows, stack = rows[continues] + 1, stack[continues]
    features[1:][is_consecutive[:-1]] = next_features[is_consecutive]
    return data._replace(
        observations=encoder.create_inputs(data.observations, features),
        next_observations=encoder.create_inputs(data.next_observations, next_features),
    )
