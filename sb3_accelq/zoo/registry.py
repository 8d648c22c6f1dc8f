"""Lookup of the zoo's algorithms and their hyperparameter files."""

from pathlib import Path
from typing import TYPE_CHECKING

from sb3_accelq.zoo import register

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm


def get_algorithms() -> dict[str, type["BaseAlgorithm"]]:
    """Return the zoo's algorithms, including this package's, and register the envs that the zoo adds.

    :return: the class for each `--algo` name
    """
    register()
    from rl_zoo3 import ALGOS, import_envs  # noqa: F401

    return ALGOS


def get_upstream_config_path(algo: str) -> Path:
    """Return the path of the hyperparameter file that rl_zoo3 ships for one of its algorithms.

    :param algo: the `--algo` name
    :return: the YAML file
    """
    import rl_zoo3

    return Path(rl_zoo3.__file__).parent / "hyperparams" / f"{algo}.yml"
