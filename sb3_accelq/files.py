"""Atomic file writes: a crash leaves the previous version of the file intact."""

import errno
import glob
import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedRandom
from pathlib import Path

_MAX_STEM_BYTES = 200  # the temporary file's name must also fit in 255 bytes
_RANDOM_DIGITS = 8


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BufferedRandom]:
    """Open a temporary file that replaces ``path`` if the block exits without an exception.

    :param path: destination file. Missing parent directories are created.
    :return: context manager that yields a readable and writable binary file
    """
    target = Path(path).resolve()
    temporary_path = _prepare_temporary_path(target)
    try:
        with temporary_path.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def require_writable(path: str | os.PathLike[str], size: int = 0) -> None:
    """Raise the ``OSError`` that ``atomic_write`` would raise, without modifying the file.

    :param path: destination file
    :param size: number of bytes that will be written
    """
    temporary_path = _prepare_temporary_path(Path(path).resolve())
    temporary_path.touch()
    temporary_path.unlink()
    if size > (free := shutil.disk_usage(temporary_path.parent).free):
        raise OSError(errno.ENOSPC, f"{size:,} B are needed, and the disk has {free:,} B free", str(path))


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write a UTF-8 text file atomically.

    :param path: destination file
    :param text: contents of the file
    """
    with atomic_write(path) as file:
        file.write(text.encode())


def remove_temporary_files(path: str | os.PathLike[str]) -> None:
    """Delete the temporary ``.draft`` files that killed writers left behind.

    :param path: destination file of those writers
    """
    target = Path(path).resolve()
    for temporary_path in target.parent.glob(f".{glob.escape(_shorten_name(target))}.{'?' * _RANDOM_DIGITS}.draft"):
        temporary_path.unlink(missing_ok=True)


def _prepare_temporary_path(target: Path) -> Path:
    # A rename ignores the permissions of the file that it replaces, so they are checked here.
    if target.exists() and not (target.is_file() and target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "The path is write-protected or is not a regular file", str(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{_shorten_name(target)}.{uuid.uuid4().hex[:_RANDOM_DIGITS]}.draft")


def _shorten_name(target: Path) -> str:
    """Truncate a long file name at a character boundary, and append a checksum that keeps it distinct."""
    if len(name := os.fsencode(target.name)) <= _MAX_STEM_BYTES:
        return target.name
    return f"{name[:_MAX_STEM_BYTES].decode(sys.getfilesystemencoding(), 'ignore')}{zlib.crc32(name):08x}"
