"""Detection, before training, of what would make a save fail."""

import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from stable_baselines3.common import callbacks

from sb3_accelq.files import require_writable


class _ByteCounter:
    byte_count = 0

    def write(self, chunk: bytes) -> None:
        self.byte_count += memoryview(chunk).nbytes


def measure_pickled_size(objects: dict[str, Any], pickler: ModuleType = cloudpickle) -> int:
    """Pickle objects without storing the result.

    :param objects: the objects by their name in error messages
    :param pickler: `pickle` or `cloudpickle`
    :return: their total size in bytes
    """
    counter = _ByteCounter()
    for name, value in objects.items():
        try:
            pickler.dump(value, counter, protocol=5)
        except (TypeError, AttributeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise ValueError(f"The model cannot be saved, as its {name} cannot be pickled: {error}") from error
    return counter.byte_count


def validate_save_paths(callback: callbacks.BaseCallback, attributes: dict[str, Any], is_first_run: bool) -> None:
    """Raise if one of SB3's callbacks would fail to save the model.

    :param callback: the run's callback
    :param attributes: the model's attributes to be saved
    :param is_first_run: whether to warn about an unpicklable attribute even if no callback saves
    """
    for path in _iterate_save_paths(callback):
        require_writable(path, measure_pickled_size(attributes))
    try:
        measure_pickled_size(attributes if is_first_run else {})
    except ValueError as error:
        warnings.warn(str(error), stacklevel=3)


def _iterate_save_paths(callback: object) -> Iterator[Path]:
    if isinstance(callback, callbacks.CheckpointCallback):
        yield Path(callback.save_path, f"{callback.name_prefix}.zip")
    if isinstance(callback, callbacks.EvalCallback) and callback.best_model_save_path is not None:
        yield Path(callback.best_model_save_path, "best_model.zip")
    is_list = isinstance(callback, callbacks.CallbackList)
    for child in vars(callback)["callbacks"] if is_list else [getattr(callback, "callback", None)]:
        if isinstance(child, callbacks.BaseCallback):
            yield from _iterate_save_paths(child)
