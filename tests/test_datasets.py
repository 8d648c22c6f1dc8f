import time

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sb3_accelq.datasets import columns

LEAF_SPACES = [
    spaces.Discrete(5, start=-2),
    spaces.Box(-1, 1, ()),
    spaces.Box(-1, 1, (1,)),
    spaces.Box(-np.inf, np.inf, (3,), np.float64),
    spaces.Box(0, 255, (2, 3, 1), np.uint8),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -1]]),
    spaces.MultiBinary(3),
]
NESTED_SPACE = spaces.Dict(a=LEAF_SPACES[0], b=LEAF_SPACES[3], c=spaces.Dict(d=LEAF_SPACES[4]))


def sample_rows(space, count, seed=0):
    space.seed(seed)
    return [space.sample() for _ in range(count)]


def generate_formats(rows):
    array = np.array(rows)
    flat = array.reshape(len(rows), -1)
    yield from (rows, array, array.tolist(), array.astype(float), array[..., None], np.asfortranarray(flat))
    yield from (pd.Series(rows), pd.DataFrame({"cell": rows}), pd.DataFrame(flat, index=range(len(rows), 0, -1)))
    yield from (pd.DataFrame(flat).convert_dtypes(), flat.astype(float).astype(str))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("space", LEAF_SPACES, ids=str)
def test_read_column_input_formats(space, count):
    rows = sample_rows(space, count)
    for values in generate_formats(rows):
        column = columns.read_column("x", values, space, bounded=True)
        assert column.shape == (count, *space.shape) and column.flags.c_contiguous
        assert column.dtype == space.dtype or column.dtype.kind == space.dtype.kind == "f"
        np.testing.assert_array_equal(column, rows)


@pytest.mark.parametrize("space", LEAF_SPACES, ids=str)
def test_read_column_reports_invalid_row(space):
    rng = np.random.default_rng(0)
    is_integer, bounded = space.dtype.kind != "f", space is not LEAF_SPACES[3]
    for invalid in [np.nan, np.inf, None, pd.NA, "x"] + [0.5] * is_integer + [256, -3, 1e30] * bounded:
        column, row = np.array(sample_rows(space, 9)).astype(object).reshape(9, -1), rng.integers(9)
        column[row, rng.integers(column.shape[1])] = invalid
        with pytest.raises(ValueError, match=f"(?s)^x must .* row {row} has"):
            columns.read_column("x", pd.DataFrame(column), space, bounded=True)


def test_read_column_dict_space():
    rows = sample_rows(NESTED_SPACE, 4)
    frame = pd.DataFrame(rows)
    for values in (rows, frame, pd.Series(rows), frame.to_dict("list"), columns.read_column("x", rows, NESTED_SPACE)):
        np.testing.assert_equal(list(columns.iterate_rows(columns.read_column("x", values, NESTED_SPACE))), rows)
    with pytest.raises(ValueError, match="x has no column 'b'"):
        columns.read_column("x", frame.drop(columns="b"), NESTED_SPACE)
    with pytest.raises(ValueError, match="x has no 'a' in row 4"):
        columns.read_column("x", [*rows, {}], NESTED_SPACE)
    with pytest.raises(ValueError, match=r"x\['a'\] and x\['b'\] must have as many rows, not 1 and 4"):
        columns.read_column("x", frame.to_dict("list") | {"a": [0]}, NESTED_SPACE)


def test_read_column_tuple_and_text_spaces():
    space = spaces.Tuple([spaces.Discrete(9), spaces.Discrete(2)])
    for values in ([(7, 1), (3, 0)], pd.DataFrame([[7.0, 1], [3, 0]], columns=[1, 0]), pd.Series([(7, 1), (3, 0)])):
        assert list(columns.iterate_rows(columns.read_column("x", values, space))) == [(7, 1), (3, 0)]
    with pytest.raises(ValueError, match="row 1 has toolong"):
        columns.read_column("x", ["a", "toolong"], spaces.Text(3))


@pytest.mark.parametrize(
    "flags", [[True, False], [1.0, 0.0], ["True", "False"], [" TRUE", "0"], [[1], [0]], pd.Series([True, "false"])]
)
def test_read_flags_input_formats(flags):
    assert columns.read_flags("done", flags).tolist() == [True, False]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"terminated": [0, 2]}, "terminated must be True, False, 0 or 1, but row 1 has 2"),
        ({"terminated": [0, np.nan]}, "terminated .* row 1"),
        ({"truncated": ["maybe", "True"]}, "truncated .* row 0 has maybe"),
        ({"truncated": False}, "truncated must have one row per transition"),
        ({"rewards": [0, 1, 2]}, "observations and rewards must have as many rows, not 2 and 3"),
        ({"rewards": [0, 1j]}, "rewards must be real"),
        ({"actions": [[1, 0], [0, 1]]}, r"actions must have shape \(2,\)"),
        ({"observations": [[0, 0, 0], [0, 0]]}, "observations must have one shape.* row 1"),
        ({"next_observations": np.zeros((3, 2))}, "next_observations must have shape"),
        ({"next_observations": [[0, 0, 0], [0, 1e40, 0]]}, "finite as float32, but row 1"),
        (dict.fromkeys(["observations", "actions", "rewards", "next_observations", "terminated"], ()), "no rows"),
    ],
)
def test_read_transitions_reports_invalid_column(overrides, message):
    states = np.full((2, 3), 1.5)  # observations may exceed their bounds
    dataset = {"observations": states, "actions": [0, 1], "rewards": [0, 1], "next_observations": states}
    with pytest.raises(ValueError, match=message):
        columns.read_transitions(
            spaces.Box(-1, 1, (3,)), spaces.Discrete(2), **(dataset | {"terminated": [0, 0]} | overrides)
        )


def test_read_transitions_is_fast_and_zero_copy():
    states, zeros = np.ones((10**6, 4), np.float32), pd.Series(np.zeros(10**6))
    inputs = states, zeros, zeros, pd.DataFrame(states), zeros
    start = time.process_time()
    dataset = columns.read_transitions(spaces.Box(0, 1, (4,)), spaces.Discrete(2), *inputs)
    assert time.process_time() - start < 1 and np.shares_memory(dataset.observations, states)


@pytest.mark.parametrize("names", [["hour", "level"], ["next_hour", "next_level"], ["hour_next", "level"]])
def test_read_transitions_matches_next_columns_by_name(names):
    frame, space = pd.DataFrame({"level": [0.0, 1.0], "hour": [7.0, 8.0]}), spaces.Box(0, 24, (2,))
    swapped = frame[["hour", "level"]].set_axis(names, axis=1)
    data = columns.read_transitions(space, spaces.Discrete(1), frame, [0, 0], [0, 0], swapped, [0, 0])
    np.testing.assert_array_equal(data.next_observations, frame)
    with pytest.raises(ValueError, match=r"\['hour', 'other'\], which don't match"):
        columns.read_transitions(
            space, spaces.Discrete(1), frame, [0, 0], [0, 0], frame.set_axis(["hour", "other"], axis=1), [0, 0]
        )


@pytest.mark.parametrize("space", [*LEAF_SPACES, NESTED_SPACE], ids=str)
def test_read_transitions_fills_missing_terminal_observation(space):
    rows = sample_rows(space, 3)
    tables = [] if space is NESTED_SPACE else [pd.DataFrame(np.reshape(rows, (3, -1))).astype(float).shift(-1)]
    for shifted in ([*rows[1:], None], pd.Series(rows).shift(-1), *tables, *(t.convert_dtypes() for t in tables)):
        data = columns.read_transitions(space, spaces.Discrete(1), rows, [0] * 3, [0] * 3, shifted, [0, 1, 1])
        np.testing.assert_equal(list(columns.iterate_rows(data.next_observations)), [*rows[1:], rows[2]])
        with pytest.raises(ValueError, match=r"(?s)next_observations.* row 2"):
            columns.read_transitions(space, spaces.Discrete(1), rows, [0] * 3, [0] * 3, shifted, [0, 1, 0])
