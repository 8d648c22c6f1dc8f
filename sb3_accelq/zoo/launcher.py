"""Entry points that start the zoo's `train` script, as a subprocess command or in this process."""

import sys
from typing import TYPE_CHECKING

from sb3_accelq.zoo import register

if TYPE_CHECKING:
    from sb3_accelq.zoo.patches import CallbackFactory


def get_train_command(arguments: list[str]) -> list[str]:
    """Return the command that runs the zoo's `train` in a subprocess.

    :param arguments: the script's command-line arguments
    :return: the argument list for `subprocess.run`
    """
    return [sys.executable, "-m", "rl_zoo3.train", *arguments]


def run_training(
    arguments: list[str], run_id: int, create_callback: "CallbackFactory", masked_ppo: bool = False
) -> None:
    """Run the zoo's `train` in this process, with the evaluation step limit for every algorithm.

    :param arguments: the script's command-line arguments
    :param run_id: the suffix of the run directory
    :param create_callback: maps the zoo's EvalCallback and the total timesteps to a callback that runs just before it
    :param masked_ppo: whether `--algo ppo` selects sb3-contrib's MaskablePPO, which the zoo lacks
    """
    register()
    from rl_zoo3.train import train

    from sb3_accelq.zoo.patches import patch_train_script

    with patch_train_script(arguments, run_id, create_callback, masked_ppo):
        train()
