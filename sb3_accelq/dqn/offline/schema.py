"""Matching of a dataset's columns to those that a model knows."""

from gymnasium import spaces

from sb3_accelq.datasets.columns import Column, Transitions, read_transitions
from sb3_accelq.datasets.dataset import TransitionDataset
from sb3_accelq.datasets.schema import Fields, Schema, decode_table, encode_table
from sb3_accelq.dqn.persistence import PersistentDQN

_MAX_PERIOD_RATIO = 1.25


def bind_dataset(model: PersistentDQN, dataset: TransitionDataset) -> Transitions:
    """Arrange a dataset's columns and category codes as a model expects them. A model without names gets the dataset's.

    :param model: the model
    :param dataset: the dataset
    :return: the transitions, in the dataset's row order. Without a schema, they are the dataset's own.
    """
    if (source := dataset.schema) is None:
        return dataset.transitions
    target, data = model.dataset_schema, dataset.transitions
    if target is None:
        if categorical := [name for name, labels in (source.observations | source.actions).items() if labels]:
            raise ValueError(
                f"The columns {categorical} are categorical, and the model's env doesn't say which number stands for "
                "which category. Construct the model with dataset.make_env(), or map the labels to the env's numbers."
            )
        target = source
    _validate_schema(source, target)
    observations, next_observations = (
        _convert_column(
            side, source.observations, dataset.observation_space, target.observations, model.observation_space
        )
        for side in (data.observations, data.next_observations)
    )
    actions = _convert_column(data.actions, source.actions, dataset.action_space, target.actions, model.action_space)
    data = data._replace(observations=observations, actions=actions, next_observations=next_observations)
    try:
        data = read_transitions(model.observation_space, model.action_space, *data)
    except ValueError as error:
        raise ValueError(
            f"The dataset is outside the model's spaces: {error}. If the action space was inferred from another log, "
            "pass from_frame() an action_space that covers both, and construct the model again."
        ) from None
    model.dataset_schema = target
    return data


def _validate_schema(source: Schema, target: Schema) -> None:
    for kind in ("observations", "actions"):
        if (actual := getattr(source, kind)).keys() != (expected := getattr(target, kind)).keys():
            raise ValueError(f"The dataset's {kind} are {list(actual)}, but the model's are {list(expected)}")
    if (
        source.period
        and target.period
        and not 1 / _MAX_PERIOD_RATIO < source.period / target.period < _MAX_PERIOD_RATIO
    ):
        raise ValueError(
            f"The dataset's period is {source.period:g} s, but the model's is {target.period:g} s: resample the table"
        )


def _convert_column(
    column: Column, source: Fields, source_space: spaces.Space, target: Fields, target_space: spaces.Space
) -> Column:
    if list(source.items()) == list(target.items()) and source_space == target_space:
        return column
    return encode_table(target, decode_table(source, column, source_space), target_space)
