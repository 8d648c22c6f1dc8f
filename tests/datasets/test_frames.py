"""`TransitionDataset.from_frame` on tables as plants record them, and `from_minari`."""

import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sb3_accelq import TransitionDataset
from sb3_accelq.datasets import frames


def make_frame(row_count=30, start="2024-01-01", freq="min", **columns):
    steps = np.arange(row_count)
    times = pd.date_range(start, periods=row_count, freq=freq)
    return pd.DataFrame({"t": times, "x": steps * 1.0, "u": steps % 7 + 0.5, "r": -steps * 1.0} | columns)


def read(frame, **overrides):
    arguments = {"observations": ["x"], "actions": ["u"], "reward": "r", "time": "t"}
    return TransitionDataset.from_frame(frame, **arguments | overrides)


def list_steps(dataset):
    """Return tuples of (x, u, r, next x, terminated, truncated)."""
    return list(zip(*(column.ravel().tolist() for column in dataset.transitions), strict=True))


def list_dropped(dataset):
    return {reason: rows.tolist() for reason, rows in dataset.dropped_rows.items()}


def list_expected_steps(rows):
    """Pair rows, which are keyed by machine and step, in plain Python."""
    steps = {}
    for (machine, step), (x, u, r, is_terminal) in sorted(rows.items()):
        next_x = x if is_terminal else rows.get((machine, step + 1), [np.nan])[0]
        if np.isfinite([x, u, r, next_x]).all():
            steps[machine, step] = x, u, r, next_x, is_terminal
    return [(*row, not row[-1] and (machine, step + 1) not in steps) for (machine, step), row in steps.items()]


@pytest.mark.parametrize("seed", range(8))
def test_from_frame_matches_naive_pairing(seed):
    rng, rows = np.random.default_rng(seed), {}
    for key in ((machine, step) for machine in "abc" for step in range(80) if rng.random() > 0.1):
        values, is_terminal = rng.integers(1000, size=3) / 8, rng.random() < 0.05
        if not is_terminal and rng.random() < 0.15:
            values[rng.integers(3)] = rng.choice([np.nan, np.inf, -np.inf])
        rows[key] = [*values, is_terminal]
    frame = pd.DataFrame([[*key, *row] for key, row in rows.items()], columns=["m", "step", "x", "u", "r", "end"])
    seconds = 600 * (frame.step + rng.uniform(-0.15, 0.15, len(frame)))  # jitter, across the end of summer time
    times = (pd.Timestamp("2024-10-26 20:00Z") + pd.to_timedelta(seconds, "s")).dt.tz_convert("Europe/Berlin")
    frame["t"] = [times, times.map(str), seconds, times.astype("int64")][seed % 4]
    frame = pd.concat([frame, frame.sample(20, random_state=seed)]).sample(frac=1, random_state=seed)
    original = frame.copy()

    dataset = read(frame, episode="m", terminated="end")
    assert list_steps(dataset) == list_expected_steps(rows)
    dropped = np.concatenate(list(dataset.dropped_rows.values()))
    assert len(dataset) + len(dropped) == len(frame) and len(set(dropped)) == len(dropped)
    assert len(dataset.dropped_rows[frames.DUPLICATE]) == 20
    pd.testing.assert_frame_equal(frame, original)


def test_dropped_rows_have_reasons():
    frame = make_frame(20).drop(index=10)
    frame.loc[3, "x"], frame.loc[6, "u"], frame.loc[14, "t"] = np.inf, np.nan, pd.NaT
    dataset = read(pd.concat([frame, frame.loc[[17]].assign(x=-1.0)]))
    assert list_dropped(dataset) == {
        "missing time": [13],
        frames.CONFLICT: [16, 19],
        frames.EPISODE_END: [18],
        frames.GAP: [9, 12],
        "missing or infinite 'x'": [3],
        "missing or infinite 'u'": [6],
        frames.INVALID_SUCCESSOR: [2, 15],
    }
    assert "Dropped 10 of 20 rows" in str(dataset) and "2  last row before a gap" in str(dataset)


@pytest.mark.parametrize("offset", [0, 17])
def test_repeated_local_hour_is_never_paired(offset):
    frame = make_frame(400, "2024-10-26 22:00Z")
    frame.loc[180:, "t"] += pd.Timedelta(seconds=offset)
    dataset = read(frame.assign(t=frame.t.dt.tz_convert("Europe/Berlin").dt.tz_localize(None)))
    assert len(dataset) == 278 and (dataset.transitions.next_observations - dataset.transitions.observations == 1).all()


@pytest.mark.parametrize(
    "time_format",
    ["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d/%m/%y %H:%M", " %d %b %Y %H:%M:%S.%f"],
)
def test_text_timestamps_equal_parsed_ones(time_format):
    frame = make_frame(40, "2024-01-10", "5h")
    dataset = read(frame.assign(t=frame.t.dt.strftime(time_format)).sample(frac=1, random_state=0))
    assert list_steps(dataset) == list_steps(read(frame)) and dataset.schema.period == 5 * 3600


def test_ambiguous_dates_need_time_format():
    frame = make_frame(40, freq="h")
    text = frame.assign(t=frame.t.dt.strftime("%d/%m/%Y %H:%M"))
    with pytest.raises(ValueError, match=r"ambiguous.*%m/%d/%Y.*%d/%m/%Y"):
        read(text)
    assert list_steps(read(text, time_format="%d/%m/%Y %H:%M")) == list_steps(read(frame))
    assert len(read(text[:20])) == 19  # within one day, both readings have the same intervals


def test_time_from_index_or_row_order():
    frame = make_frame(m=[0, 1] * 15)
    shuffled, expected = frame.set_index("t").sample(frac=1, random_state=0), list_steps(read(frame))
    assert list_steps(read(shuffled)) == list_steps(read(shuffled, time=None)) == expected
    assert list_steps(read(frame, time=None, episode=["m"])) == list_steps(read(frame, episode="m"))


def test_irregular_times_need_max_gap():
    frame = make_frame(t=pd.to_datetime(np.cumsum([1, 10, 100] * 10), unit="s"))
    with pytest.raises(ValueError, match=r"no regular period.*max_gap"):
        read(frame)
    assert [len(read(frame, max_gap=gap)) for gap in ("2min", 50, "50", pd.Timedelta(seconds=5))] == [29, 19, 19, 9]


def test_reward_function_gets_sorted_rows():
    frame = make_frame().sample(frac=1, random_state=0)
    for reward in (lambda rows: rows.x.shift(-1), lambda rows: rows.x.to_numpy() + 1, lambda _: frame.x + 1):
        data = read(frame, reward=reward).transitions
        np.testing.assert_array_equal(data.rewards, data.next_observations[:, 0])


def test_terminal_row_without_action_ends_previous_step():
    frame = make_frame(6, end=[0, 0, 1, 0, 0, 1], r=[1.0, 2, -100, 3, 4, 5])
    frame.loc[2, "u"] = np.nan
    assert list_steps(dataset := read(frame, terminated="end")) == [
        (0, 0.5, 1, 1, False, False),
        (1, 1.5, -98, 1, True, False),
        (3, 3.5, 3, 4, False, False),
        (4, 4.5, 4, 5, False, False),
        (5, 5.5, 5, 5, True, False),
    ]
    assert list_dropped(dataset) == {frames.FINAL_STATE: [2]}


@pytest.mark.parametrize(
    ("columns", "expected", "first_action"),
    [
        ({"u": [2.5, 0, 97]}, spaces.Box(0, 97, (1,)), [2.5]),
        ({"u": [40, 0, 100]}, spaces.Box(0, 100, (1,)), [40]),
        ({"u": [1.0, np.nan, -1.0]}, spaces.Discrete(3, start=-1), 1),
        ({"u": ["TRUE", "false", "false"]}, spaces.Discrete(2), 1),
        ({"u": ["on ", "None", "on"]}, spaces.Discrete(2), 1),
        ({"u": pd.Categorical([50, 0, 0], [100, 0, 50])}, spaces.Discrete(3), 2),
        ({"u": [3, 1, 2], "v": ["b", "a", "a"]}, spaces.MultiDiscrete([3, 2], start=[1, 0]), [3, 1]),
        ({"u": [0.5, 1, 2], "v": [7, 7, 7]}, spaces.Box(np.float32([0.5, 7]), np.float32([2, 7])), [0.5, 7]),
    ],
)
def test_action_space_inference(columns, expected, first_action):
    dataset = read(make_frame(3, **columns), actions=list(columns))
    assert dataset.action_space == dataset.make_env().action_space == expected
    assert dataset.transitions.actions[0].tolist() == first_action


def test_observations_keep_categories_and_precision():
    meter = 1e9 + np.arange(4) / 100
    frame = make_frame(4, mode=["eco", "boost", "eco", " "], meter=meter, x=["1.5", " 2", "3e0", "NA"])
    dataset = read(frame, observations=["meter", "mode", "x"])
    assert dataset.schema.observations == {"meter": None, "mode": ["boost", "eco"], "x": None}
    expected = {"categorical": [[0], [1]], "numeric": [[meter[1], 2], [meter[2], 3]]}
    np.testing.assert_equal(dataset.transitions.next_observations, expected)
    assert read(frame).observation_space == spaces.Box(-np.inf, np.inf, (1,), np.float32)


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({}, {"observations": ["y"]}, "observations names 'y', but the table has 0 such columns"),
        ({}, {"observations": ["x", "x"]}, "each only once"),
        ({}, {"observations": ["x", "u"]}, "in both observations and actions"),
        ({}, {"observations": ["t"]}, "Column 't' has the dtype datetime"),
        ({"x": [1.0] * 29 + ["Bad"]}, {}, "Column 'x' must hold numbers, but row 29 has 'Bad'"),
        ({"x": ["21,5", "21,7"] * 15}, {}, "row 0 has '21,5'.*decimal separator"),
        ({"u": ["45 %", "50 %"] * 15}, {}, "row 0 has '45 %'.*unit"),
        ({"x": ["eco", "Eco"] * 15}, {}, r"several ways: \['eco', 'Eco'\]"),
        ({"x": [[1, 2]] * 30}, {}, "holds arrays"),
        ({"x": [0] * 29 + [1e300]}, {}, "finite as float32, but row 29"),
        ({"x": [1, None, None] * 10}, {}, "'x' is missing or infinite in 67% of the rows.*ffill"),
        ({"x": [1, None] * 15}, {}, "no two consecutive valid rows"),
        ({"end": [0, 2] * 15}, {"terminated": "end"}, "'end' must be True, False, 0 or 1, but row 1 has 2"),
        ({"t": ["2024-01-01"] * 29 + ["noon"]}, {}, "row 29 has 'noon'"),
        ({"t": np.arange(30) // 2}, {}, "100% of the rows share their time step.*episode"),
        ({"t": [*range(18), *range(0, 60, 5)], "m": [0] * 18 + [1] * 12}, {"episode": "m"}, "no regular.*row 18"),
        ({"v": [0, 1] * 15}, {"actions": ["u", "v"]}, r"\['v'\] are discrete, but \['u'\] are continuous"),
        ({}, {"action_space": spaces.Box(0, 5, (1,))}, "'u' must be in the action space.*row 5 has 5.5"),
        ({}, {"action_space": spaces.Discrete(9)}, "'u' must be in the action space.*row 0 has 0.5"),
        ({}, {"action_space": spaces.Box(0, 9, (2,))}, "one element for each column"),
        ({"u": ["a", "b"] * 15}, {"action_space": spaces.Discrete(3)}, "one value from 0 for each of"),
        ({}, {"reward": lambda rows: 0.0}, r"must return shape \(30,\)"),
        ({}, {"max_gap": "soon"}, "max_gap must be"),
    ],
)
def test_from_frame_names_the_cause(columns, arguments, message):
    with pytest.raises(ValueError, match=message):
        read(make_frame(**columns), **arguments)


@pytest.mark.slow
def test_million_rows_load_in_seconds_with_proportional_memory():
    peaks = []
    for row_count in (250_000, 1_000_000):
        frame = make_frame(row_count, m=np.arange(row_count) % 10, mode=np.resize(["a", "b", "c"], row_count))
        frame = frame.sample(frac=1, random_state=0)
        tracemalloc.start()
        start = time.process_time()
        assert len(read(frame, observations=["x", "mode"], episode="m")) == row_count - 10
        assert time.process_time() - start < 10
        peaks.append(tracemalloc.get_traced_memory()[1] / row_count)
        tracemalloc.stop()
    assert peaks[1] < min(1.1 * peaks[0], 300)


def test_from_minari_pairs_steps_within_episodes():
    def make_episode(first, terminations):
        states, zeros = np.arange(first, first + len(terminations) + 1), np.zeros(len(terminations), int)
        fields = {"actions": zeros, "rewards": zeros + 1.0, "terminations": terminations, "truncations": zeros}
        return SimpleNamespace(observations={"state": states}, **fields)

    episodes = [make_episode(0, [False, True]), make_episode(3, []), make_episode(5, [False, False])]
    both_spaces = {"observation_space": spaces.Dict(state=spaces.Discrete(9)), "action_space": spaces.Discrete(2)}
    dataset = TransitionDataset.from_minari(SimpleNamespace(iterate_episodes=lambda: iter(episodes), **both_spaces))
    expected = {"state": [0, 1, 5, 6]}, [0] * 4, [1] * 4, {"state": [1, 2, 6, 7]}, [0, 1, 0, 0], [0, 0, 0, 1]
    np.testing.assert_equal(tuple(dataset.transitions), expected)
