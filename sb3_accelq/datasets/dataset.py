"""`TransitionDataset`: logged transitions with their spaces and column names."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.datasets.episodes import read_episodes
from sb3_accelq.datasets.schema import Fields, Schema

if TYPE_CHECKING:
    import pandas as pd


class TransitionDataset:
    """Logged transitions, for `fit` and `evaluate_offline`. Printing it shows its columns and the dropped rows.

    :param transitions: validated columns. Each episode's steps are consecutive, and its last step is terminated or
        truncated.
    :param observation_space: space of one observation
    :param action_space: space of one action
    :param schema: the names and categories of the columns, if the transitions come from a table
    :param dropped_rows: by reason, the positions of the table's rows that start no transition
    """

    def __init__(
        self,
        transitions: Transitions,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        schema: Schema | None = None,
        dropped_rows: dict[str, np.ndarray] | None = None,
    ) -> None:
        self.transitions, self.observation_space, self.action_space = transitions, observation_space, action_space
        self.schema, self.dropped_rows = schema, dropped_rows or {}

    @classmethod
    def from_frame(
        cls,
        frame: "pd.DataFrame",
        observations: str | Sequence[str],
        actions: str | Sequence[str],
        reward: "str | Callable[[pd.DataFrame], Any]",
        time: str | None = None,
        episode: str | Sequence[str] | None = None,
        terminated: str | None = None,
        action_space: spaces.Space | None = None,
        *,
        time_format: str | None = None,
        max_gap: float | str | timedelta | None = None,
    ) -> Self:
        """Create a dataset from a table with one row per time step, in any order.

        A row holds an observation, the action selected in response, and that action's reward. The episode's following
        row holds the next observation. A gap or a missing value truncates the episode.

        :param frame: the table, which is not modified. A name can also be that of an index level.
        :param observations: names of the columns that the policy reads: numbers, booleans, text or categories
        :param actions: names of the columns that the policy sets
        :param reward: a column name, or a function from the table, sorted by episode and time, to (row_count,) rewards
        :param time: name of a column of timestamps or numbers. By default a DatetimeIndex, or else the row order.
        :param episode: names of the columns that identify the machine or the run
        :param terminated: name of a boolean column that is true in the last row of an episode with no future rewards
        :param action_space: by default a discrete space for categories and for integers that span at most 16 values,
            and otherwise a Box over the logged range
        :param time_format: the `strptime` format of text timestamps, if it cannot be inferred
        :param max_gap: for a table without a regular period, the longest interval that is one step: a duration such as
            "5min", or a number of seconds or of a numeric time column's units. By default a step is 0.5 to 1.5 times
            the median interval.
        :return: the dataset
        """
        from sb3_accelq.datasets.frames import read_frame

        names = observations, actions, reward, time, episode, terminated
        return cls(*read_frame(frame, *names, action_space, time_format, max_gap))

    @classmethod
    def from_minari(cls, minari_dataset: Any) -> Self:
        """Create a dataset from all episodes of a Minari dataset.

        :param minari_dataset: a `minari.MinariDataset`, as from `minari.load_dataset`
        :return: the dataset, with the same spaces
        """
        if not hasattr(minari_dataset, "iterate_episodes"):
            raise TypeError(f"Expected a MinariDataset, as from minari.load_dataset(), got {minari_dataset!r}")
        both_spaces = minari_dataset.observation_space, minari_dataset.action_space
        return cls(read_episodes(minari_dataset.iterate_episodes(), *both_spaces), *both_spaces)

    def __len__(self) -> int:
        return len(self.transitions.rewards)

    def __repr__(self) -> str:
        terminated, truncated = self.transitions.terminated, self.transitions.truncated
        episode_count = np.count_nonzero((terminated | truncated)[:-1]) + 1
        schema = self.schema or Schema({}, {})
        lines = [
            f"TransitionDataset: {len(self):,} transitions in {episode_count:,} episodes, "
            f"{np.count_nonzero(terminated):,} of them terminated",
            f"  Observations: {_format_fields(schema.observations)}{self.observation_space}",
            f"  Actions: {_format_fields(schema.actions)}{self.action_space}",
            *([f"  Period: {schema.period:g} s"] if schema.period else []),
        ]
        if counts := {reason: len(rows) for reason, rows in self.dropped_rows.items()}:
            total = sum(counts.values())
            lines.append(f"  Dropped {total:,} of {total + len(self):,} rows:")
            lines += [f"    {count:>{len(f'{total:,}')},}  {reason}" for reason, count in counts.items()]
        return "\n".join(lines)

    def make_env(self) -> gym.Env:
        """Create an env that declares the dataset's spaces and columns, to construct a model. It cannot be stepped.

        :return: the env
        """
        return DatasetEnv(self.observation_space, self.action_space, self.schema)


class DatasetEnv(gym.Env):
    """An env without dynamics. Pickled models name this class, so its path is part of the format.

    :param observation_space: space of one observation
    :param action_space: space of one action
    :param schema: the columns that the spaces' elements come from
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, schema: Schema | None) -> None:
        self.observation_space, self.action_space, self.schema = observation_space, action_space, schema

    def reset(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise, because a dataset cannot simulate the plant."""
        raise RuntimeError(
            "The env of TransitionDataset.make_env() only declares the spaces, and cannot be reset or stepped. "
            "Use fit() and evaluate_offline(), or call set_env() with a simulator before learn()."
        )

    step = reset


def _format_fields(fields: Fields) -> str:
    names = [str(name) if labels is None else f"{name} {labels}" for name, labels in fields.items()]
    return f"{', '.join(names)} as " if names else ""
