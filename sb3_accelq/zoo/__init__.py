"""rl-zoo3 integration, and the only package that imports rl_zoo3.

Importing rl_zoo3 calls `register`, so the modules that `register` needs import rl_zoo3 inside their functions. At
module level, the import would be circular.
"""

ALGORITHM_NAMES = {"fastdqn": "FastDQN", "hbpaql": "HBPAQL", "nespaql": "NesPAQL", "cql": "CQL"}


def register() -> None:
    """Add this package's algorithms, Optuna samplers and hyperparameters to rl_zoo3. Repeated calls have no effect.

    The import hook calls it when rl_zoo3 is imported, except after `pip install --target`, which ignores .pth files.

    :raises ImportError: if the installed rl_zoo3 lacks a patch target; nothing is patched in that case
    """
    from rl_zoo3 import ALGOS

    from sb3_accelq.zoo.patches import install_patches

    if not all(isinstance(ALGOS.get(algo), type) for algo in ALGORITHM_NAMES):
        install_patches()
