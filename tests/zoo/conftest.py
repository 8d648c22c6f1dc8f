import runpy
import shlex
import sys
import warnings

import pytest
from zoo_helpers import RecordingCallback


@pytest.fixture(autouse=True)
def run_zoo(tmp_path, monkeypatch):
    """Return a function that runs a zoo script as `python -m` does, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("MPLBACKEND", "Agg")

    def run_script(command):
        script, *arguments = shlex.split(command)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        warnings.filterwarnings("ignore", ".*found in sys.modules")
        runpy.run_module(f"rl_zoo3.{script}", run_name="__main__", alter_sys=True)

    return run_script


@pytest.fixture
def recorded():
    """The records of `zoo_helpers.RecordingCallback` for this test."""
    RecordingCallback.records.clear()
    yield RecordingCallback.records
    RecordingCallback.records.clear()
