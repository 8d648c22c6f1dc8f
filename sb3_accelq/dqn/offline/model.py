"""The model's methods for logged data."""

from collections.abc import Iterable
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_accelq.checks import parse_float, parse_int
from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.datasets.dataset import TransitionDataset
from sb3_accelq.dqn.collection.masks import find_mask_key
from sb3_accelq.dqn.networks.robust_normalization import RobustNormalizer
from sb3_accelq.dqn.offline import inference, reading, split
from sb3_accelq.dqn.offline.caution import Term, compute_conservative_term, compute_online_term
from sb3_accelq.dqn.offline.evaluation import OfflineReport, evaluate_policy_offline
from sb3_accelq.dqn.offline.history import attach_history
from sb3_accelq.dqn.offline.identity import find_known_rows
from sb3_accelq.dqn.offline.loop import FitLoop, select_update_count
from sb3_accelq.dqn.offline.schema import bind_dataset
from sb3_accelq.dqn.offline.storage import store_transitions
from sb3_accelq.dqn.persistence import PersistentDQN
from sb3_accelq.dqn.serialization.inputs import describe_inputs
from sb3_accelq.spaces.tree import Observation


class OfflineDQN(PersistentDQN):
    """The base class of `FastDQN` that trains on logged transitions."""

    if TYPE_CHECKING:  # `FastDQN` adds the options and the training methods

        def __getattr__(self, name: str) -> Any: ...

    def fit(
        self,
        observations: TransitionDataset | Any,
        actions: ArrayLike | None = None,
        rewards: ArrayLike | None = None,
        next_observations: Any = None,
        terminated: ArrayLike | None = None,
        n_updates: int | None = None,
        truncated: ArrayLike | None = None,
        *,
        callback: MaybeCallback = None,
        action_masks: ArrayLike | None = None,
        next_action_masks: ArrayLike | None = None,
        caution: float = 1.0,
        held_out_fraction: float | None = None,
        tb_log_name: str | None = None,
        progress_bar: bool = True,
    ) -> Self:
        """Train on a log without stepping the env. Pass either a `TransitionDataset`, or the log's columns.

        The training rows are added to the replay buffer, unless it has them already. A following `learn` counts them
        as steps already explored.

        :param observations: a dataset; or (row_count, *observation_space.shape), or a mapping of those for a Dict
        :param actions: (row_count, *action_space.shape)
        :param rewards: (row_count,)
        :param next_observations: as `observations`
        :param terminated: (row_count,) whether the next observation is a terminal state
        :param n_updates: number of gradient steps; by default half the number of rows, from 10,000 to 100,000
        :param truncated: (row_count,) whether the episode ended by a timeout
        :param callback: called after every gradient step, which `num_timesteps` counts during the call
        :param action_masks: (row_count, mask_width) True for each legal action
        :param next_action_masks: the same for the next observations; by default taken from the rows that have those
        :param caution: weight of a loss that lowers the values of actions that the data doesn't show
        :param held_out_fraction: of the episodes, to reserve for `evaluate_offline`; by default 0.2 of a dataset, and 0
            of columns. A log of fewer than 1,000 rows is not split.
        :param tb_log_name: name of the TensorBoard run; by default the class's name and "_fit"
        :param progress_bar: whether to show a progress bar
        :return: the model
        """
        n_updates = None if n_updates is None else parse_int("n_updates", n_updates)
        caution = parse_float("caution", caution, 0, open_high=True)
        if held_out_fraction is None:
            held_out_fraction = split.DEFAULT_HELD_OUT_FRACTION * isinstance(observations, TransitionDataset)
        held_out_fraction = parse_float("held_out_fraction", held_out_fraction, 0, 1, open_high=True)
        columns = observations, actions, rewards, next_observations, terminated, truncated
        data, masks = self._read_log(Transitions._make(columns), action_masks, next_action_masks)
        self._validate_learning_rate()
        if encoder := self._history_encoder:
            if self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs:
                raise ValueError("fit() cannot train RecurrentPolicy under VecNormalize: pass it norm_obs=False")
            data = attach_history(data, encoder)
        n_updates = select_update_count(len(data.rewards)) if n_updates is None else n_updates
        hashes, record = split.hash_steps(data), self._run_state.fit_record
        is_held_out = split.split_rows(hashes, reading.find_consecutive_rows(data), held_out_fraction, record)
        training_data = reading.select_rows(data, ~is_held_out)
        with self._open_session(False, callback is not None) as session:
            loop = FitLoop(self, data, masks, is_held_out, callback, tb_log_name or f"{type(self).__name__}_fit")
            self._store_log(training_data, masks and (masks[0][~is_held_out], masks[1][~is_held_out]))
            split.record_split(record, hashes, is_held_out)
            term = record.conservative_term  # a call that only stores rows keeps it
            if n_updates:
                step_values = inference.convert_rewards(self, training_data)
                self._calibrate_normalizers(loop.training_sample[0].observations, *step_values)
                term = compute_conservative_term(self.learner, *step_values, caution)
            loop.run(session, n_updates, term, progress_bar)
        return self

    def evaluate_offline(
        self,
        dataset: TransitionDataset,
        *,
        action_masks: ArrayLike | None = None,
        next_action_masks: ArrayLike | None = None,
    ) -> OfflineReport:
        """Compare the deterministic policy to the controller that produced a log, on rows that no `fit` trained on.

        :param dataset: the log that was passed to `fit`, a longer version of it, or another one
        :param action_masks: as for `fit`
        :param next_action_masks: as for `fit`
        :return: the report, whose `is_improvement` is True only if the log supports it
        """
        if self._history_encoder:
            raise ValueError("evaluate_offline does not support RecurrentPolicy: its estimators assume no hidden state")
        if not isinstance(dataset, TransitionDataset):
            raise ValueError(f"dataset must be a TransitionDataset, got {type(dataset).__name__}")
        data, masks = self._read_log(Transitions._make([dataset, *[None] * 5]), action_masks, next_action_masks)
        is_held_out = ~find_known_rows(split.hash_steps(data), self._run_state.fit_record.trained_hashes)
        select_actions = partial(inference.select_greedy_actions, self)
        model_spaces = self.observation_space, self.action_space
        return evaluate_policy_offline(data, is_held_out, select_actions, *model_spaces, self.gamma, 0, masks)

    def dump_logs(self) -> None:
        """Write the logs of the running `learn` or `fit` call."""
        if (loop := self._run_state.fit_loop) is None:
            super().dump_logs()
        else:
            loop.dump_logs()

    def _read_log(
        self, columns: Transitions, action_masks: ArrayLike | None, next_action_masks: ArrayLike | None
    ) -> tuple[Transitions, reading.Masks | None]:
        """Validate a log, which is either a dataset in place of the observations, or columns."""
        if not self._is_built:
            raise ValueError("The model has no networks: construct it with an env, such as dataset.make_env()")
        given = [name for name, column in columns._asdict().items() if column is not None]
        if isinstance(columns.observations, TransitionDataset):
            if len(given) > 1:
                raise ValueError(f"A dataset already has {given[1]}. Pass n_updates= and callback= by keyword.")
            columns = bind_dataset(self, columns.observations)
        elif missing := [name for name in columns._fields[:-1] if name not in given]:
            raise ValueError(
                f"fit() needs a TransitionDataset or all columns, but got a {type(columns.observations).__name__} "
                f"without {', '.join(missing)}. For a table, see TransitionDataset.from_frame."
            )
        raw_inputs = describe_inputs(self.env, self.observation_space, self._run_state.loaded_inputs)["raw"]
        raw_shapes = {key: tuple(shape) for key, (shape, _) in raw_inputs.items()}
        data = reading.read_transitions(self.observation_space, self.action_space, raw_shapes, *columns)
        encoder = self.learner.action_encoder
        mask_key = find_mask_key(self.observation_space, encoder.mask_width) if self._run_state.use_masking else None
        return data, reading.read_masks(data, encoder, mask_key, action_masks, next_action_masks)

    def _store_log(self, data: Transitions, masks: reading.Masks | None) -> None:
        run_state, replay = self._run_state, self._get_replay_adapter()
        is_one_step = self.n_steps == run_state.default_n_steps
        added = store_transitions(data, masks, replay, self.env, is_one_step, run_state.fit_record.trained_hashes)
        run_state.offline_step_count += len(added.rewards)
        run_state.nonzero_reward_count += int(np.count_nonzero(added.rewards))
        run_state.trained_with_masks |= masks is not None

    def _calibrate_normalizers(self, observations: Observation, rewards: np.ndarray, discounts: np.ndarray) -> None:
        if isinstance(normalizer := self.learner.normalizer, RobustNormalizer):
            normalizer.calibrate_for_log(inference.convert_observations(self, observations), rewards, discounts)
            self.learner.policy.q_net_target.get_submodule("scaling").load_state_dict(normalizer.state_dict())

    def _get_online_conservative_term(self) -> Term | None:
        return compute_online_term(self._run_state.fit_record, self._n_updates)

    def _write_archive(self, file: IO[bytes], members: dict[str, Any], *selection: Iterable[str] | None) -> None:
        step, loop = self.num_timesteps, self._run_state.fit_loop
        self.num_timesteps = step if loop is None else loop.env_step_count
        try:
            super()._write_archive(file, members, *selection)
        finally:
            self.num_timesteps = step
