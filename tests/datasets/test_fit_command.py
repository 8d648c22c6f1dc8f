"""`sb3-accelq fit` on CSV files as spreadsheets and plant historians save them."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from sb3_accelq import NesPAQL, TransitionDataset, cli, fit_command

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "timestamp": pd.date_range("2024-03-11", periods=20, freq="6h").repeat(2),
        "machine": ["01", "1"] * 20,
        "level °C": RNG.normal(50, 10, 40).round(2),
        "alarm": RNG.choice(["None", "high"], 40),
        "valve": RNG.uniform(0, 100, 40).round(1),
        "reward": RNG.normal(size=40).round(3),
    }
)
TEXT = FRAME.to_csv(index=False, lineterminator="\n")
GERMAN_TEXT = FRAME.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
FIRST_LEVEL = str(FRAME["level °C"][0])
OPTIONS = ["--observations", "level °C", "alarm", "--actions", "valve", "--time", "timestamp", "--episode", "machine"]


@pytest.fixture
def create_arguments(tmp_path):
    def create(contents, *options):
        (path := tmp_path / "log.csv").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return ["fit", str(path), *OPTIONS, "--reward", "reward", "--out", str(tmp_path / "out"), *options]

    return create


def read_dataset(arguments):
    return fit_command.read_dataset(cli._create_parser().parse_args(arguments))


FORMATS = {
    "plain": [TEXT],
    "bom and crlf": [TEXT.replace("\n", "\r\n").encode("utf-8-sig")],
    "padding": [TEXT.replace(",", " , ")],
    "title and empty rows": ["Export of line 4\n\n" + TEXT + ",,,,,\n\n"],
    "tabs in utf-16": [TEXT.replace(",", "\t").encode("utf-16"), "--encoding", "utf-16"],
    "german": [GERMAN_TEXT.encode("cp1252"), "--encoding", "cp1252", "--decimal", ","],
    "expression": [TEXT, "--reward=-(0 * `level °C` - reward) + (alarm == 'off')"],
}


@pytest.mark.parametrize("name", FORMATS)
def test_file_formats_give_the_same_dataset(name, create_arguments):
    expected = TransitionDataset.from_frame(FRAME, ["level °C", "alarm"], "valve", "reward", "timestamp", "machine")
    dataset = read_dataset(create_arguments(*FORMATS[name]))
    np.testing.assert_equal(tuple(dataset.transitions), tuple(expected.transitions))
    assert dataset.schema == expected.schema and len(dataset) == 38


def test_column_options(create_arguments):
    text = FRAME.assign(alarm=[10, 20, 20, None] * 10).to_csv(index=False).replace(FIRST_LEVEL, "Bad", 1)
    options = "--missing", "Bad", "--categorical", "alarm", "--action-low", "-5", "--action-high", "105"
    dataset = read_dataset(create_arguments(text, *options))
    assert dataset.dropped_rows["missing or infinite 'level °C'"].tolist() == [0]
    assert dataset.schema.observations["alarm"] == [10, 20]
    assert (dataset.action_space.low, dataset.action_space.high) == (-5, 105)


ERRORS = {
    "utf-16": ("--encoding", TEXT.encode("utf-16")),
    "decimal comma": ("row 2 has .*decimal separator", GERMAN_TEXT),
    "thousands": ("'1.234' in row 2", GERMAN_TEXT.replace(FIRST_LEVEL.replace(".", ","), "1.234"), "--decimal", ","),
    "surplus field": ("more fields than its header", TEXT.replace(".", ",")),
    "missing column": (r"no columns \['valve'\]. Its header is .*'Valve'", TEXT.replace("valve", "Valve")),
    "repeated column": ("has 2 such columns", TEXT.replace("reward", "valve")),
    "empty": ("It is empty", ""),
    "reward": ("--reward 'profit' is neither", TEXT, "--reward", "profit"),
    "bounds": ("--action-low and --action-high need", TEXT, "--action-low", "0"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_invalid_file_exits_with_the_cause(name, create_arguments, tmp_path):
    message, *inputs = ERRORS[name]
    with pytest.raises(SystemExit, match="2") as exit_info:
        cli.main(create_arguments(*inputs))
    assert pytest.ExceptionInfo.from_exception(exit_info.value.__context__).match(message)
    assert not (tmp_path / "out").exists()


def test_command_writes_model_onnx_and_report(create_arguments, tmp_path, capsys):
    cli.main(create_arguments(TEXT, "-n", "20"))
    output, directory = capsys.readouterr(), tmp_path / "out"
    assert (directory / "report.txt").read_text(encoding="utf-8") in output.out and "20/20" in output.err
    assert (directory / "report.png").read_bytes().startswith(b"\x89PNG")
    feeds = {"numeric": np.float32(FRAME[["level °C"]]), "categorical": np.int64(FRAME[["alarm"]] == "high")}
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    expected = NesPAQL.load(directory / "model.zip").predict(FRAME, deterministic=True)[0]
    np.testing.assert_allclose(session.run(["action"], feeds)[0], expected, atol=0.1)
    assert "level °C" in session.get_modelmeta().custom_metadata_map["columns"]
