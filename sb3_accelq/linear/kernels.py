"""The compiled update rules of the linear learners, and their online and replay loops."""

from typing import NamedTuple

import numpy as np

from sb3_accelq.envs.action_selection import select_greedy_action
from sb3_accelq.envs.stepper import EnvStepper, RngAddresses, reset_env, step_env
from sb3_accelq.linear.encoding import (
    TABLE,
    Encoding,
    add_features,
    compute_features,
    compute_q_value,
    inline_kernel,
    kernel,
)

Q_LEARNING, GREEDY_GQ, COUPLED = range(3)
MAIN, AUXILIARY = 0, 1  # weight vectors: v and u for Coupled Q-learning, theta and w for Greedy-GQ
ACTION, REWARD, TERMINATED = range(3)
MAX_SQUARED_NORM, MAX_REWARD, MAX_VALUE = range(3)
NO_UPDATES, ONLINE, REPLAY = range(3)
STEPS, EPISODES = range(2)
N_SLOTS = 4  # of phi: 0 and 1 alternate as the current and the next state, and 2 and 3 hold a replayed transition


class UpdateRule(NamedTuple):
    """The hyperparameters of an update. Each learning rate decays as `rate / (1 + step / decay_steps) ** power`.

    :param kind: `Q_LEARNING`, `GREEDY_GQ` or `COUPLED`
    :param gamma: discount factor
    :param decay_steps: time scale of the decay
    :param main_rate: initial learning rate of the main weights
    :param main_power: its decay exponent
    :param auxiliary_rate: initial learning rate of the auxiliary weights
    :param auxiliary_power: its decay exponent
    :param whitening: whitening coefficient of `COUPLED`
    """

    kind: int
    gamma: float
    decay_steps: float
    main_rate: float
    main_power: float = 1.0
    auxiliary_rate: float = 0.0
    auxiliary_power: float = 1.0
    whitening: float = 0.0


class LearnerState(NamedTuple):
    """The arrays that the kernels update in place.

    :param weights: (2, n_blocks, width) `MAIN` and `AUXILIARY` weights
    :param codes: (2 * capacity, code_size) ring buffer; rows 2i and 2i + 1 are transition i's two observations
    :param outcomes: (capacity, 3) `ACTION`, `REWARD` and `TERMINATED` of each transition
    :param n_stored: (1,) number of transitions written, including overwritten ones
    :param n_updates: (1,) number of updates
    :param maxima: (3,) running maxima of |phi|^2, |reward| and |Q|
    """

    weights: np.ndarray
    codes: np.ndarray
    outcomes: np.ndarray
    n_stored: np.ndarray
    n_updates: np.ndarray
    maxima: np.ndarray


class Rollout(NamedTuple):
    """The policy settings, scratch buffers and outputs of `collect_and_update`.

    :param epsilon: probability of sampling the action from the behavior policy
    :param behavior_cdf: (n_actions,) cumulative distribution of the behavior policy
    :param update_mode: `NO_UPDATES`, `ONLINE` or `REPLAY`
    :param episode: (2,) length and return of the current episode; a length of 0 resets the environment
    :param returns: (max_episodes,) output: returns of the finished episodes
    :param counts: (2,) output: numbers of `STEPS` and of finished `EPISODES`
    :param q: (n_actions,) scratch buffer for Q-values
    :param codes: (2, code_size) scratch buffer for the codes of slots 0 and 1
    """

    epsilon: float
    behavior_cdf: np.ndarray
    update_mode: int
    episode: np.ndarray
    returns: np.ndarray
    counts: np.ndarray
    q: np.ndarray
    codes: np.ndarray


@kernel
def _update_weights(
    rule: UpdateRule,
    weights: np.ndarray,
    phi: np.ndarray,
    slot: int,
    blocks: tuple[int, int],
    n_actions: int,
    transition: tuple[int, float, bool],
    step: int,
    maxima: np.ndarray,
) -> None:
    """Update on the transition from `phi[slot]` to `phi[slot ^ 1]`, as if phi were scaled to a norm of at most 1."""
    squared_scale = maxima[MAX_SQUARED_NORM] if maxima[MAX_SQUARED_NORM] > 1 + 1e-9 else 1.0
    (block, next_block), (action, reward, terminated) = blocks, transition
    main_rate, auxiliary_rate = rule.main_rate / squared_scale, rule.auxiliary_rate / squared_scale
    if rule.decay_steps < np.inf:
        log_decay = np.log1p(step / rule.decay_steps)
        main_rate *= np.exp(-rule.main_power * log_decay)
        auxiliary_rate *= np.exp(-rule.auxiliary_power * log_decay)
    discount = 0.0 if terminated else rule.gamma
    bootstrap = AUXILIARY if rule.kind == COUPLED else MAIN
    next_action, next_value = 0, -np.inf
    for candidate in range(n_actions):
        candidate_value = compute_q_value(weights, bootstrap, phi, slot ^ 1, next_block, candidate)
        if candidate_value > next_value:
            next_action, next_value = candidate, candidate_value
    value = compute_q_value(weights, MAIN, phi, slot, block, action)
    maxima[MAX_REWARD] = max(maxima[MAX_REWARD], abs(reward))
    maxima[MAX_VALUE] = max(maxima[MAX_VALUE], abs(value), abs(discount * next_value))
    td_error = reward + discount * next_value - value
    add_features(weights, MAIN, phi, slot, block, action, main_rate * td_error)  # eqs. 3 and 4b
    if rule.kind != Q_LEARNING:
        auxiliary_value = compute_q_value(weights, AUXILIARY, phi, slot, block, action)
        if rule.kind == GREEDY_GQ:
            add_features(weights, MAIN, phi, slot ^ 1, next_block, next_action, -main_rate * discount * auxiliary_value)
            auxiliary_error = td_error - auxiliary_value
        else:  # eq. 4a, if whitening is 0
            auxiliary_error = value - rule.whitening * auxiliary_value
            if rule.whitening < 1:
                decay = 1 - auxiliary_rate * squared_scale * (1 - rule.whitening)
                for index in range(weights.shape[1]):
                    for k in range(weights.shape[2]):
                        weights[AUXILIARY, index, k] *= decay
        add_features(weights, AUXILIARY, phi, slot, block, action, auxiliary_rate * auxiliary_error)


@inline_kernel
def _load_slot(
    encoding: Encoding, codes: np.ndarray, index: int, phi: np.ndarray, slot: int, maxima: np.ndarray
) -> int:
    """Call `compute_features`, and track the maximum squared norm."""
    block = compute_features(encoding, codes, index, phi, slot)
    if encoding.kind >= TABLE:
        for row in range(phi.shape[1]):
            total = 0.0
            for k in range(phi.shape[2]):
                total += phi[slot, row, k] ** 2
            maxima[MAX_SQUARED_NORM] = max(maxima[MAX_SQUARED_NORM], total)
    else:  # the built-in features have norm 1
        maxima[MAX_SQUARED_NORM] = 1.0
    return block


@inline_kernel
def _update_from_row(
    rule: UpdateRule, n_actions: int, state: LearnerState, row: int, phi: np.ndarray, slot: int, blocks: tuple[int, int]
) -> None:
    transition = int(state.outcomes[row, ACTION]), state.outcomes[row, REWARD], state.outcomes[row, TERMINATED] != 0
    _update_weights(rule, state.weights, phi, slot, blocks, n_actions, transition, state.n_updates[0], state.maxima)
    state.n_updates[0] += 1


@kernel
def _replay_row(rule: UpdateRule, encoding: Encoding, state: LearnerState, phi: np.ndarray, uniform: float) -> None:
    row = int(uniform * min(state.n_stored[0], len(state.outcomes)))
    block = _load_slot(encoding, state.codes, 2 * row, phi, 2, state.maxima)
    next_block = _load_slot(encoding, state.codes, 2 * row + 1, phi, 3, state.maxima)
    _update_from_row(rule, encoding.n_actions, state, row, phi, 2, (block, next_block))


@kernel
def replay_rows(
    rule: UpdateRule, encoding: Encoding, state: LearnerState, phi: np.ndarray, uniforms: np.ndarray
) -> None:
    """Update the weights on uniformly sampled rows of the replay buffer.

    :param rule: the hyperparameters
    :param encoding: the feature map
    :param state: the weights and the replay buffer
    :param phi: (N_SLOTS, n_rows, width) scratch buffer
    :param uniforms: (n_updates,) samples from U(0, 1), each of which selects a row
    """
    for uniform in uniforms:
        _replay_row(rule, encoding, state, phi, uniform)


@kernel
def _load_observation(
    encoding: Encoding, code: np.ndarray, codes: np.ndarray, phi: np.ndarray, slot: int, maxima: np.ndarray
) -> int:
    """Write `code` to `codes[slot]` and its features to `phi[slot]`, and return the state's first block."""
    for k in range(len(code)):
        codes[slot, k] = code[k]
    return _load_slot(encoding, codes, slot, phi, slot, maxima)


@inline_kernel
def _commit_step(
    rule: UpdateRule,
    encoding: Encoding,
    state: LearnerState,
    rollout: Rollout,
    phi: np.ndarray,
    slot: int,
    blocks: tuple[int, int],
    outcome: tuple[int, float, bool, bool],
    uniform: float,
) -> None:
    """Store, learn from and count one transition. As one kernel, it is atomic with respect to KeyboardInterrupt."""
    action, reward, terminated, done = outcome
    codes, outcomes, episode, counts = state.codes, state.outcomes, rollout.episode, rollout.counts
    row = state.n_stored[0] % len(outcomes)
    for k in range(codes.shape[1]):
        codes[2 * row, k], codes[2 * row + 1, k] = rollout.codes[slot, k], rollout.codes[slot ^ 1, k]
    outcomes[row, ACTION], outcomes[row, REWARD], outcomes[row, TERMINATED] = action, reward, terminated
    state.n_stored[0] += 1
    if rollout.update_mode == ONLINE:
        _update_from_row(rule, encoding.n_actions, state, row, phi, slot, blocks)
    elif rollout.update_mode == REPLAY:
        _replay_row(rule, encoding, state, phi, uniform)
    counts[STEPS] += 1
    episode[0], episode[1] = episode[0] + 1, episode[1] + reward
    if done:
        rollout.returns[counts[EPISODES]] = episode[1]
        episode[0] = episode[1] = 0
        counts[EPISODES] += 1


@kernel
def collect_and_update(
    stepper: EnvStepper,
    env_rng: RngAddresses,
    rule: UpdateRule,
    encoding: Encoding,
    state: LearnerState,
    rollout: Rollout,
    phi: np.ndarray,
    uniforms: np.ndarray,
) -> None:
    """Run the epsilon-greedy policy with one update per step, until `uniforms` is used or `rollout.returns` is full.

    :param stepper: the environment's stepper
    :param env_rng: the environment's generator, from `run_loop`
    :param rule: the hyperparameters
    :param encoding: the feature map
    :param state: the weights and the replay buffer
    :param rollout: the policy settings and the outputs
    :param phi: (N_SLOTS, n_rows, width) scratch buffer
    :param uniforms: (max_steps, 3) samples from U(0, 1), for exploration, action selection and replay
    """
    step = slot = block = 0
    while step < len(uniforms) and rollout.counts[EPISODES] < len(rollout.returns):
        if rollout.episode[0] == 0:
            reset_env(stepper, env_rng)
        if rollout.episode[0] == 0 or step == 0:
            block = _load_observation(encoding, stepper.observation, rollout.codes, phi, slot, state.maxima)

        if uniforms[step, 0] < rollout.epsilon:
            action = 0
            while action < encoding.n_actions - 1 and uniforms[step, 1] >= rollout.behavior_cdf[action]:
                action += 1
        else:
            for action in range(encoding.n_actions):
                rollout.q[action] = compute_q_value(state.weights, MAIN, phi, slot, block, action)
            action = select_greedy_action(rollout.q, uniforms[step, 1])

        reward, terminated, done = step_env(stepper, env_rng, action)
        next_block = _load_observation(encoding, stepper.observation, rollout.codes, phi, slot ^ 1, state.maxima)
        outcome = action, reward, terminated, done
        _commit_step(rule, encoding, state, rollout, phi, slot, (block, next_block), outcome, uniforms[step, 2])
        step, slot, block = step + 1, slot ^ 1, next_block
