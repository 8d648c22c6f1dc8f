"""Registers sb3_accelq's algorithms when rl_zoo3 is imported. `sb3_accelq_hook.pth` runs this at start-up.

The zoo has no plugin interface, and it fixes `--algo`'s choices before it imports `--gym-packages`.
Every Python process in the environment imports this module, so it imports nothing but `sys`.
"""

import sys

ALGORITHMS = ("fastdqn", "hbpaql", "nespaql", "cql")  # duplicated, since importing sb3_accelq may fail


class _UnavailableAlgorithm:
    """Placeholder in the zoo's ALGOS that raises ImportError with the cause when it is used."""

    def __init__(self, algo: str, cause: BaseException) -> None:
        self._algo, self._cause = algo, cause

    def __call__(self, *args: object, **kwargs: object) -> None:
        cause = f"{type(self._cause).__name__}: {self._cause}"
        raise ImportError(f"{self._algo} is unavailable, because sb3_accelq failed to load. {cause}") from self._cause

    load = __call__


def _mark_unavailable(cause: BaseException) -> None:
    """Install placeholders. This patch cannot be in sb3_accelq.zoo.patches, since importing that may have failed."""
    from functools import wraps

    from rl_zoo3 import ALGOS

    ALGOS.update({algo: _UnavailableAlgorithm(algo, cause) for algo in ALGORITHMS})  # type: ignore[misc]
    from rl_zoo3.exp_manager import ExperimentManager

    original_read = ExperimentManager.read_hyperparameters

    @wraps(original_read)
    def read_hyperparameters(manager: ExperimentManager, *args: object, **kwargs: object) -> object:
        # Otherwise `train` fails first on the missing hyperparameter file.
        if isinstance(algorithm := ALGOS.get(manager.algo), _UnavailableAlgorithm):
            algorithm()
        return original_read(manager, *args, **kwargs)

    ExperimentManager.read_hyperparameters = read_hyperparameters  # type: ignore[method-assign, assignment]


def _register_algorithms() -> None:
    """Never raises, so that the zoo's own algorithms work even if sb3_accelq does not."""
    try:
        from sb3_accelq.zoo import register

        register()
    except (Exception, SystemExit) as cause:
        from contextlib import suppress

        with suppress(Exception):  # the zoo itself is broken, and raises when it is used
            _mark_unavailable(cause)


class _ZooFinder:
    _is_searching = False  # re-entrancy guard: another hook may also query every finder

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        """Return rl_zoo3's module spec, with a loader that registers the algorithms after executing it."""
        if name != "rl_zoo3" or self._is_searching:
            return None
        self._is_searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        exec_module = spec.loader.exec_module

        def exec_and_register(module: object) -> None:
            exec_module(module)  # type: ignore[arg-type]
            if getattr(module, "__name__", None) == name:  # a zip file's modules share one loader
                _register_algorithms()

        spec.loader.exec_module = exec_and_register  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _ZooFinder())  # type: ignore[arg-type]
