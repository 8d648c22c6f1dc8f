"""Opening of paths and streams, so that a failed save loses nothing and a failed load names its file."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import open_path

from sb3_accelq.files import atomic_write

File = str | os.PathLike[str] | io.BufferedIOBase


def resolve_destination(path: str | os.PathLike[str], suffix: str) -> Path:
    """Apply SB3's naming rules to a path.

    :param path: the user's path
    :param suffix: appended if the path has none
    :return: the file to write, with "_2" appended if a directory has its name
    """
    target = Path(path) if Path(path).suffix else Path(f"{os.fspath(path)}.{suffix}")
    return Path(f"{target}_2") if target.is_dir() else target


@contextmanager
def open_for_writing(path: File, suffix: str) -> Iterator[Any]:
    """Open a temporary file, which replaces a path or is copied to a stream if the block succeeds.

    :param path: the destination
    :param suffix: appended to a path that has none
    :return: a binary file that supports reading and seeking
    """
    if isinstance(path, str | os.PathLike):
        with atomic_write(resolve_destination(path, suffix)) as file:
            yield file
        return
    stream = open_path(path, "w")
    with tempfile.TemporaryDirectory() as directory, Path(directory, "model").open("x+b") as file:
        yield file
        file.seek(0)
        shutil.copyfileobj(file, stream)
    stream.flush()


@contextmanager
def open_for_reading(path: File, suffix: str, description: str) -> Iterator[Any]:
    """Open a file, and convert any error in the block to a `ValueError` that names it.

    :param path: the source
    :param suffix: appended to a path that does not exist or is a directory
    :param description: what the file should hold, such as "a model"
    :return: a binary file
    """
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    # A directory often has the name of the zip file beside it, as in the zoo's logs.
    source: Any = path if name is None else f"{name}.{suffix}" if Path(name).is_dir() else name
    file = open_path(source, "r", suffix=suffix)
    try:
        yield file
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"Cannot load {description} from {getattr(file, 'name', path)}: {error}") from error
    finally:
        if name is not None:
            file.close()
