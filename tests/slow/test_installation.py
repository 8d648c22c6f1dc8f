"""The Pong command from each kind of install, outside the checkout. The git install takes the last commit."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [[CHECKOUT], [f"git+{CHECKOUT.as_uri()}"], ["-e", CHECKOUT]], ids=["wheel", "git", "editable"]
)
def test_pong_train_and_enjoy(source, tmp_path):
    def run_python(*arguments):
        return subprocess.run([python, *arguments], cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    # Reuse this environment's libraries, but not its .pth files, which point to this package.
    (next((tmp_path / "env").rglob("site-packages")) / "zz.pth").write_text(sysconfig.get_path("purelib"))
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", *source)
    location = Path(run_python("-c", "import sb3_accelq; print(sb3_accelq.__file__)").strip())
    assert location.is_relative_to(CHECKOUT if "-e" in source else tmp_path) and python != Path(sys.executable)
    pong = ["--algo", "nespaql", "--env", "PongNoFrameskip-v4", "-f", "logs"]
    assert "Saving to" in run_python("-m", "rl_zoo3.train", *pong, "-n", "200", "-params", "learning_starts:100")
    assert "Atari Episode Score" in run_python("-m", "rl_zoo3.enjoy", *pong, "--no-render", "-n", "1200")
