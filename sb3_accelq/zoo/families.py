"""Families of env ids from other packages. A package is imported only when one of its ids is requested."""

import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import gymnasium as gym
import numpy as np

MINATAR_PREFIX = "MinAtar/"
# id prefix: (required packages, function that registers the ids)
_FAMILIES: dict[str, tuple[list[str], Callable[[], object]]] = {
    MINATAR_PREFIX: (["minatar"], lambda: import_module("minatar.gym").register_envs()),
    "MiniGrid-": (["minigrid"], lambda: import_module("minigrid")),
    "dm_control/": (["shimmy", "dm_control"], lambda: import_module("shimmy")),
}


def register_family(env_id: str, required: bool = True) -> None:
    """Register the family of an env id, if it belongs to one.

    :param env_id: the requested env
    :param required: whether a missing package raises ValueError
    """
    for prefix, (packages, register_envs) in _FAMILIES.items():
        if not env_id.startswith(prefix) or env_id in gym.registry:
            continue
        if not (missing := [package for package in packages if find_spec(package) is None]):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="glfw")  # no display, which only rendering requires
                warnings.filterwarnings("ignore", ".*Overriding environment")  # a misspelled id registers twice
                register_envs()
        elif required:
            raise ValueError(f"{env_id} requires a package that is not installed: pip install {' '.join(missing)}")


class UpscaleRender(gym.Wrapper):
    """Convert MinAtar's rendering, one pixel per cell with values in [0, 1], to a video frame."""

    def render(self) -> np.ndarray:  # type: ignore[override]
        """Render the env at 32 pixels per cell.

        :return: (32 * height, 32 * width, 3) uint8
        """
        frame = np.round(255 * np.asarray(self.env.render())).astype(np.uint8)
        return frame.repeat(32, 0).repeat(32, 1)
