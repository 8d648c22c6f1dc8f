"""A common interface for writing to and sampling from CompactReplayBuffer and any other SB3 buffer."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_accelq.datasets.columns import Transitions, iterate_rows
from sb3_accelq.replay.batch import Batch
from sb3_accelq.replay.buffer import CompactReplayBuffer, check_available_memory
from sb3_accelq.replay.normalization import get_sampling_normalizer
from sb3_accelq.spaces.tree import get_leaves, map_leaves
from sb3_accelq.spaces.validation import reshape_to_batch

TRAINED_POSITIONS = 4  # leading positions of a sampled sequence that are trained on
SB3_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
MaskPair = tuple[np.ndarray, np.ndarray]


class ReplayConfig(Protocol):
    """The hyperparameters that `ReplayAdapter.configure` reads."""

    @property
    def n_steps(self) -> int: ...
    @property
    def trace_lambda(self) -> float: ...
    @property
    def gamma(self) -> float: ...
    @property
    def prioritized_replay(self) -> bool: ...
    @property
    def priority_exponent(self) -> float: ...
    @property
    def replay_buffer_kwargs(self) -> Mapping[str, Any]: ...


def create_replay_adapter(buffer: Any, rng: np.random.Generator, normalizer: VecNormalize | None) -> "ReplayAdapter":
    """Create the adapter for a replay buffer.

    :param buffer: any SB3 replay buffer
    :param rng: generator for sampling from a CompactReplayBuffer
    :param normalizer: the VecNormalize to apply to samples, if any
    :return: the adapter
    """
    return (_CompactAdapter if isinstance(buffer, CompactReplayBuffer) else ReplayAdapter)(buffer, rng, normalizer)


def supports_n_step_and_priorities(buffer_class: type | None) -> bool:
    """Check whether a buffer class supports `n_steps` and `prioritized_replay`.

    :param buffer_class: the class, or None for the default
    :return: True if it inherits the sampling methods of CompactReplayBuffer
    """
    cls = buffer_class or CompactReplayBuffer
    return all(getattr(cls, name, None) is getattr(CompactReplayBuffer, name) for name in ("sample", "_get_samples"))


class ReplayAdapter:
    """Access any SB3 buffer through its `add` and `sample`.

    :param buffer: the replay buffer
    :param rng: generator for sampling from a CompactReplayBuffer
    :param normalizer: the VecNormalize to apply to samples, if any
    """

    def __init__(self, buffer: Any, rng: np.random.Generator, normalizer: VecNormalize | None) -> None:
        self.buffer, self.rng, self.normalizer = buffer, rng, normalizer
        self._gamma = 1.0

    @property
    def transition_count(self) -> int:
        """The number of stored transitions, summed over all envs."""
        return self.buffer.size() * self.buffer.n_envs

    @property
    def uses_global_rng(self) -> bool:
        """Whether sampling uses NumPy's global generator instead of `rng`."""
        return True

    def configure(self, config: ReplayConfig) -> None:
        """Apply the model's hyperparameters before each use, as the buffer may come from another run.

        :param config: the hyperparameters
        """
        buffer, n_steps = self.buffer, config.n_steps
        if config.prioritized_replay:
            raise ValueError(f"prioritized_replay needs the default replay buffer, not {type(buffer).__name__}")
        if config.trace_lambda and n_steps > 1:
            raise ValueError(f"trace_lambda needs the default replay buffer, not {type(buffer).__name__}")
        if isinstance(buffer, NStepReplayBuffer):
            kwargs = config.replay_buffer_kwargs  # as in SB3, they apply unless the model's n_steps exceeds 1
            buffer.n_steps = kwargs.get("n_steps", n_steps) if n_steps == 1 else n_steps
            buffer.gamma = kwargs.get("gamma", config.gamma) if n_steps == 1 else config.gamma
        elif n_steps > 1 and getattr(buffer, "n_steps", 1) != n_steps:
            raise ValueError(f"n_steps={n_steps} needs the default replay buffer, not {type(buffer).__name__}")
        self._gamma = config.gamma

    def reserve_capacity(self, transition_count: int, mask_width: int) -> None:
        """Check that the buffer can hold a run.

        :param transition_count: number of transitions that will be added
        :param mask_width: length of an action mask, or 0 without masks
        """
        buffer = self.buffer
        if mask_width:
            raise ValueError(
                f"The env has action masks, which {type(buffer).__name__} cannot store. "
                "Use the default replay buffer, or call learn(..., use_masking=False)."
            )
        leaves = [leaf for value in vars(buffer).values() for leaf in get_leaves(value).values()]
        capacity = buffer.buffer_size * buffer.n_envs
        transition_bytes = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray)) // capacity
        check_available_memory(min(transition_count, capacity - self.transition_count), transition_bytes)

    def cut_trajectories(self, will_mark_done: bool = False) -> None:
        """End all trajectories at the newest row, so that no return or relabelled goal spans a manual reset.

        :param will_mark_done: whether the caller is about to set `dones` in that row
        """
        buffer = self.buffer
        if isinstance(buffer, HerReplayBuffer):
            with warnings.catch_warnings(action="ignore"):  # its warning is about load_replay_buffer
                buffer.truncate_last_trajectory()
        elif isinstance(buffer, NStepReplayBuffer) and buffer.size():
            buffer.timeouts[buffer.pos - 1] += 1 - buffer.dones[buffer.pos - 1]
            buffer.dones[buffer.pos - 1] = 1

    def add(self, transition: tuple[Any, ...], masks: MaskPair | None) -> None:
        """Store one validated transition per env.

        :param transition: the six arguments of SB3's `ReplayBuffer.add`
        :param masks: action masks of the observation and the next one, each (n_envs, n_outputs), or None
        """
        obs, next_obs, *rest = transition
        self.buffer.add(deepcopy(obs), deepcopy(next_obs), *rest)  # SB3's Dict buffers reshape them in place

    def add_transitions(self, transitions: Transitions, is_consecutive: np.ndarray, masks: MaskPair | None) -> None:
        """Store validated dataset columns.

        :param transitions: columns of shape (n_rows, n_envs, ...)
        :param is_consecutive: (n_rows, n_envs) True where the next row continues the trajectory
        :param masks: action masks of the observations and the next ones, each (n_rows, n_envs, n_outputs), or None
        """
        dones = transitions.terminated | transitions.truncated
        if getattr(self.buffer, "n_steps", 1) > 1:  # such a buffer represents a discontinuity only as a timeout
            dones = ~is_consecutive
        timeouts = dones & ~transitions.terminated
        pairs = iterate_rows((transitions.observations, transitions.next_observations))
        for row, (obs, next_obs) in enumerate(pairs):
            infos = [{"TimeLimit.truncated": timeout} for timeout in timeouts[row].tolist()]
            step = obs, next_obs, transitions.actions[row], transitions.rewards[row], dones[row], infos
            self.add(step, masks and (masks[0][row], masks[1][row]))

    def sample_batch(
        self, batch_size: int, importance_exponent: float | None = None, by_reference: bool = False
    ) -> Batch:
        """Sample a training batch.

        :param batch_size: number of transitions
        :param importance_exponent: exponent of the importance weights, or None to sample uniformly
        :param by_reference: whether images may be returned as `FrameView`s
        :return: the batch
        """
        if not self.transition_count:
            raise ValueError("The replay buffer is empty: collect transitions before training")
        normalizer = get_sampling_normalizer(self.buffer, self.normalizer)
        return self._convert_samples(self.buffer.sample(batch_size, env=normalizer))

    def sample_sequences(
        self, batch_size: int, lookahead: int, importance_exponent: float | None = None, batch_count: int = 1
    ) -> Batch:
        """Sample a batch of sequences from the default buffer.

        :param batch_size: number of transitions to train on
        :param lookahead: least number of positions from each of those to its sequence's end
        :param importance_exponent: exponent of the importance weights, or None to sample uniformly
        :param batch_count: number of such batches to join. Each gets an equal number of the sequences.
        :return: the batch
        """
        # A priority belongs to a single transition. Otherwise neighbors share their lookahead.
        trained_length = 1 if importance_exponent is not None else TRAINED_POSITIONS
        uniforms, length = (
            self.rng.random(batch_count * -(-batch_size // trained_length)),
            trained_length + lookahead - 1,
        )
        trained_count = batch_size if batch_count == 1 else trained_length * len(uniforms)
        return self.buffer.sample_sequences(uniforms, length, trained_count, self.normalizer, importance_exponent)

    def update_priorities(self, batch: Batch, errors: np.ndarray) -> None:
        """Set the priorities of sampled transitions.

        :param batch: a batch sampled by priority
        :param errors: (batch_size,) TD errors
        """
        self.buffer.priorities.update_priorities(batch.slots, errors)

    def _convert_samples(self, samples: ReplayBufferSamples | DictReplayBufferSamples) -> Batch:
        batch_size, source = len(samples.rewards), f"{type(self.buffer).__name__}.sample()'s"

        def read_field(name: str, space: Any) -> Any:
            arrays = map_leaves(lambda tensor: tensor.detach().cpu().numpy(), getattr(samples, name))
            return reshape_to_batch(f"{source} {name}", arrays, space, batch_size)

        def read_scalars(name: str) -> np.ndarray:
            return read_field(name, np.empty(())).astype(np.float32)

        discounts = self._gamma if getattr(samples, "discounts", None) is None else read_scalars("discounts")
        return Batch(
            read_field("observations", self.buffer.observation_space),
            read_field("actions", self.buffer.action_space),
            read_scalars("rewards"),
            ((1 - read_scalars("dones")) * discounts).astype(np.float32),
            read_field("next_observations", self.buffer.observation_space),
            np.ones(batch_size, np.float32),
        )


class _CompactAdapter(ReplayAdapter):
    """Access a CompactReplayBuffer directly, except through methods that a subclass overrides."""

    @property
    def uses_global_rng(self) -> bool:
        return self._is_overridden("sample") or self._is_overridden("_get_samples")

    def configure(self, config: ReplayConfig) -> None:
        buffer, prioritized = self.buffer, config.prioritized_replay
        if prioritized and self.uses_global_rng:
            raise ValueError(f"prioritized_replay would bypass the sample() of {type(buffer).__name__}")
        if config.trace_lambda and config.n_steps > 1 and self.uses_global_rng:
            raise ValueError(f"trace_lambda would bypass the sample() of {type(buffer).__name__}")
        buffer.n_steps = config.n_steps
        buffer.gamma = self._gamma = config.gamma
        buffer.priority_exponent = config.priority_exponent if prioritized else None

    def reserve_capacity(self, transition_count: int, mask_width: int) -> None:
        self.buffer.reserve_capacity(transition_count, mask_width)

    def cut_trajectories(self, will_mark_done: bool = False) -> None:
        buffer = self.buffer
        buffer.cut_trajectories()
        if will_mark_done and buffer.size():  # a timeout still bootstraps
            buffer.timeouts[buffer.pos - 1] += 1 - buffer.dones[buffer.pos - 1]

    def add(self, transition: tuple[Any, ...], masks: MaskPair | None) -> None:
        buffer, row = self.buffer, self.buffer.pos
        if self._is_overridden("add"):
            super().add(transition, masks)
        else:
            buffer.write_row(*transition)
        if masks is not None and (added := (buffer.pos - row) % buffer.buffer_size or buffer.buffer_size == 1):
            if added > 1:
                raise ValueError(f"{type(buffer).__name__}.add() stores several rows, whose action masks are unknown")
            buffer.set_masks(row, *masks)

    def add_transitions(self, transitions: Transitions, is_consecutive: np.ndarray, masks: MaskPair | None) -> None:
        if self._is_overridden("add"):
            return super().add_transitions(transitions, is_consecutive, masks)
        rows = self.buffer.write_transitions(transitions, is_consecutive)
        if masks is not None:
            self.buffer.set_masks(rows, *masks)

    def sample_batch(
        self, batch_size: int, importance_exponent: float | None = None, by_reference: bool = False
    ) -> Batch:
        buffer = self.buffer
        if not self.uses_global_rng:
            return buffer.sample_batch(self.rng.random(batch_size), self.normalizer, importance_exponent, by_reference)
        with buffer.record_batches() as gathered:
            batch = super().sample_batch(batch_size)
        if buffer.next_masks is None:
            return batch
        # SB3's samples have no mask fields, so the masks come from the batches that the subclass gathered.
        if not gathered or not np.array_equal(np.concatenate([item.actions for item in gathered]), batch.actions):
            raise ValueError(
                f"{type(buffer).__name__}.sample() must return the rows that super() sampled, in their order, "
                "or their action masks are unknown"
            )
        fields = ("weights", "masks", "next_masks")
        return batch._replace(**{name: np.concatenate([getattr(item, name) for item in gathered]) for name in fields})

    def _is_overridden(self, method: str) -> bool:
        return getattr(getattr(self.buffer, method), "__func__", None) is not getattr(CompactReplayBuffer, method)
