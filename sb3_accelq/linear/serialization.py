"""The file format of the linear learners: an npz archive with a JSON header and no pickled objects."""

import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import gymnasium as gym
import numpy as np

from sb3_accelq.files import atomic_write
from sb3_accelq.linear.features import Features, FeatureTable, GaussianGrid, OneHot
from sb3_accelq.linear.migrations import migrate_format_1

FORMAT = "sb3_accelq.linear"
VERSION = 2
_FEATURE_CLASSES = {cls.__name__: cls for cls in (OneHot, GaussianGrid, FeatureTable)}

PathOrFile = str | os.PathLike[str] | IO[bytes]


def _add_default_suffix(path: Path) -> Path:
    return path if path.suffix else path.with_suffix(".zip")


def write_archive(path: PathOrFile, contents: dict[str, Any]) -> None:
    """Write a learner's data.

    :param path: a binary file, or a path, which is written atomically and gets the suffix `.zip` if it has none
    :param contents: JSON-serializable data, which may contain NumPy arrays at any depth
    """
    arrays: dict[str, Any] = {}

    def store_array(value: np.ndarray) -> dict[str, str]:
        name = f"array_{len(arrays)}"
        arrays[name] = value
        return {"__array__": name}

    header = json.dumps({"format": FORMAT, "version": VERSION, **contents}, default=store_array)
    archive = io.BytesIO()  # writing a zip requires seeks, which pipes and files in append mode do not support
    np.savez_compressed(archive, header=header, allow_pickle=False, **arrays)
    if isinstance(path, str | os.PathLike):
        with atomic_write(_add_default_suffix(Path(path))) as file:
            file.write(archive.getvalue())
    else:
        path.write(archive.getvalue())
        path.flush()


def read_archive(path: PathOrFile) -> dict[str, Any]:
    """Read a learner's data, and raise `ValueError` for a corrupt file or a newer format.

    :param path: a path, with or without the suffix `.zip`, or a binary file
    :return: the contents, migrated to the current format
    """
    if isinstance(path, str | os.PathLike):
        path = Path(path) if Path(path).is_file() else _add_default_suffix(Path(path))
        data = path.read_bytes()
    else:
        if path.seekable():  # as in Stable-Baselines3, a buffer that was just written needs no rewinding
            path.seek(0)
        data = path.read()
    try:
        archive = np.load(io.BytesIO(data))
        contents = json.loads(
            str(archive["header"]),
            object_hook=lambda entry: archive[entry["__array__"]][()] if "__array__" in entry else entry,
        )
        if contents["format"] != FORMAT:
            raise ValueError(f"expected format {FORMAT!r}, got {contents['format']!r}")
        version = int(contents["version"])
    except (ValueError, LookupError, TypeError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is corrupt, or is not a saved linear learner") from error
    if version > VERSION:
        raise ValueError(f"{path} has format version {version}, newer than {VERSION}: upgrade sb3_accelq")
    return migrate_format_1(contents) if version == 1 else contents


def serialize_features(features: Features) -> dict[str, Any] | None:
    """Convert a feature object to data for `write_archive`.

    :param features: the feature object
    :return: its class name and arguments, or None for a function, which cannot be saved
    """
    name = type(features).__name__
    return {"kind": name, "arguments": vars(features)} if name in _FEATURE_CLASSES else None


def deserialize_features(description: dict[str, Any]) -> Features:
    """Recreate a feature object.

    :param description: the result of `serialize_features`
    :return: the feature object
    """
    return _FEATURE_CLASSES[description["kind"]](**description["arguments"])


def serialize_space(space: gym.Space) -> dict[str, Any] | None:
    """Convert a space to data for `write_archive`.

    :param space: the space
    :return: the constructor arguments of a Discrete or Box space, or None for any other
    """
    if isinstance(space, gym.spaces.Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    return {"low": space.low, "high": space.high} if isinstance(space, gym.spaces.Box) else None


def deserialize_space(description: dict[str, Any]) -> gym.Space:
    """Recreate a space.

    :param description: the result of `serialize_space`
    :return: the Discrete or Box space
    """
    if "n" in description:
        return gym.spaces.Discrete(**description)
    return gym.spaces.Box(**description, dtype=description["low"].dtype)
