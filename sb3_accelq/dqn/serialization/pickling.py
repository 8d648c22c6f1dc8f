"""Pickling of a VecEnv with its wrappers, and of references to the model that is being saved."""

import inspect
import io
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import cloudpickle
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

_CURRENT_MODEL: ContextVar[object] = ContextVar("current_model", default=None)


@contextmanager
def use_current_model(model: object) -> Iterator[None]:
    """Declare the model that is being saved or loaded, so that its attributes and its env can refer back to it.

    :param model: the model
    """
    token = _CURRENT_MODEL.set(model)
    try:
        yield
    finally:
        _CURRENT_MODEL.reset(token)


def get_current_model() -> object:
    """Get the model that is being saved or loaded. Files name this function, so its path is part of the format.

    :return: the model, or None
    """
    return _CURRENT_MODEL.get()


def unpickle_model(algorithm: Any, *args: Any) -> Any:
    """Rebuild a pickled model. Pickles name this function, so its path is part of the format.

    :param algorithm: the model's class
    :param args: the other arguments from `FastDQN.__reduce__`
    :return: the model
    """
    return algorithm._unpickle(*args)


class _EnvPickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """SB3's wrappers hold their class's members, which cannot be pickled, and VecNormalize would drop its env."""
        if not isinstance(value, VecEnvWrapper):
            return super().reducer_override(value)
        state = {name: attribute for name, attribute in vars(value).items() if name != "class_attributes"}
        return object.__new__, (type(value),), state, None, None, _restore_wrapper


def _restore_wrapper(wrapper: VecEnvWrapper, state: dict[str, Any]) -> None:
    vars(wrapper).update(state, class_attributes=dict(inspect.getmembers(type(wrapper))))


def serialize_env(env: VecEnv | None) -> bytes:
    """Pickle an env. One that holds processes or native objects is replaced by None, with a warning.

    :param env: the model's env
    :return: the argument for `pickle.loads`
    """
    try:
        _EnvPickler(stream := io.BytesIO()).dump(env)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        warnings.warn(f"The model's env cannot be pickled, so the copy needs set_env(): {error}", stacklevel=3)
        return serialize_env(None)
    return stream.getvalue()
