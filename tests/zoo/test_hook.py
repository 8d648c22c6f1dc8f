"""Registration with the zoo, and its failure modes."""

import subprocess
import sys

import pytest
import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager

import sb3_accelq_hook
from sb3_accelq.zoo import ALGORITHM_NAMES, register
from sb3_accelq.zoo.manager import AccelQExperimentManager
from sb3_accelq.zoo.patches import PATCH_TARGETS

BROKEN_INSTALL_SCRIPT = """
import sys

class FailingFinder:
    def find_spec(self, name, path=None, target=None):
        if name == "numba":
            raise RuntimeError("no locator available")

sys.meta_path.insert(0, failing_finder := FailingFinder())
import sb3_accelq_hook, rl_zoo3
from rl_zoo3.train import train

def run_train(algo):
    sys.argv = ["train", "--algo", algo, "-n", "8", "--eval-freq", "-1"]
    train()

run_train("dqn")
for use_algorithm in (lambda: run_train("nespaql"), lambda: rl_zoo3.ALGOS["cql"].load("model.zip")):
    try:
        use_algorithm()
    except ImportError as error:
        print(error, "from", type(error.__cause__).__name__)

sys.meta_path.remove(failing_finder)
import sb3_accelq.zoo
sb3_accelq.zoo.register()
print("registered:", rl_zoo3.ALGOS["nespaql"].__name__)
"""


def test_import_failure_affects_only_accelq_algorithms():
    out = subprocess.run(
        [sys.executable, "-c", BROKEN_INSTALL_SCRIPT], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    assert "Saving to logs/dqn" in out and "registered: NesPAQL" in out
    for algo in ("nespaql", "cql"):
        cause = "RuntimeError: no locator available from RuntimeError"
        assert f"{algo} is unavailable, because sb3_accelq failed to load. {cause}" in out


def test_hook_lists_all_algorithms():
    assert tuple(ALGORITHM_NAMES) == sb3_accelq_hook.ALGORITHMS


def test_register_checks_all_targets_before_patching(monkeypatch):
    monkeypatch.delitem(rl_zoo3.ALGOS, "cql")
    monkeypatch.delattr(ExperimentManager, "_maybe_normalize")
    monkeypatch.setattr(rl_zoo3.utils, "create_test_env", lambda env_id, other: None)
    owners = (ExperimentManager, rl_zoo3.utils, rl_zoo3.utils.StoreDict)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(ImportError, match=r"_maybe_normalize is missing.*create_test_env has .*\(env_id other\)"):
        register()
    assert [dict(vars(owner)) for owner in owners] == before and "cql" not in rl_zoo3.ALGOS


def test_every_override_is_a_checked_target():
    overrides = {name for name in vars(AccelQExperimentManager) if callable(vars(ExperimentManager).get(name))}
    assert len(overrides) == 10
    assert {f"exp_manager:ExperimentManager.{name}" for name in overrides} <= PATCH_TARGETS.keys()


def test_user_manager_subclass_keeps_overrides():
    class CustomManager(ExperimentManager):
        def __init__(self, algo):
            super().__init__(None, algo, "CartPole-v1", "logs")

        def read_hyperparameters(self):
            return super().read_hyperparameters()[0]["policy"]

    assert CustomManager("nespaql").read_hyperparameters() == "AutoPolicy"
    assert type(CustomManager("dqn")) is CustomManager
