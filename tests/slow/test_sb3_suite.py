"""SB3's own DQN tests, from its source release, with each algorithm substituted for DQN."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import stable_baselines3
from helpers import ALGORITHMS


@pytest.fixture(scope="module")
def suite_directory(tmp_path_factory):
    directory, release = tmp_path_factory.mktemp("sb3"), f"stable-baselines3=={stable_baselines3.__version__}"
    download = ["pip", "download", "--no-deps", "--no-binary", "stable-baselines3", "-d", directory, release]
    subprocess.run([sys.executable, "-m", *download], check=True)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
        archive.extractall(directory, [member for member in archive if "/tests/" in member.name], filter="data")
    return next(directory.glob("*/tests"))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_sb3_tests_pass(suite_directory, algorithm):
    files = [path for path in suite_directory.glob("test_*.py") if "DQN" in path.read_text()]
    python_path = os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[2])])
    env = os.environ | {"DQN_SUBSTITUTE": algorithm.__name__, "PYTHONPATH": python_path}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "dqn_substitution",
        "-m",
        "not expensive",
        "--disable-warnings",
        *files,
    ]
    subprocess.run(command, cwd=suite_directory.parent, env=env, check=True)
