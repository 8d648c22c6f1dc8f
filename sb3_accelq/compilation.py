"""Numba's compilation options and the on-disk cache for all kernels."""

import hashlib
import logging
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from numba.extending import overload

from sb3_accelq.files import atomic_write

# Never "nnan" or "ninf": NaN and infinity must propagate, so that divergence is detected.
_FAST_MATH = {
    "exact": False,
    "contracted": {"contract"},
    "reordered": {"contract", "reassoc"},
    "fast": {"contract", "reassoc", "nsz", "arcp"},
}
_PACKAGE_DIRECTORY = Path(__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size

Compiler = Callable[[Callable[..., Any]], Any]
KERNELS: dict[str, Any] = {}  # by `get_kernel_name`


def compiler(*dependencies: str, math: str = "exact", inline: bool = False, allocates: bool = True) -> Compiler:
    """Create a decorator that compiles a kernel and caches it on disk.

    :param dependencies: directories or files that define the kernel's callees, relative to the package, such as
        ``"envs"`` or ``"dqn/heads.py"``. A change to any of them, or to the kernel's own file, invalidates the cache.
    :param math: permitted floating-point optimizations: "exact", "contracted", "reordered" or "fast"
    :param inline: whether to inline the kernel into its callers
    :param allocates: whether the kernel allocates arrays. False disables reference counting.
    :return: the decorator
    """
    options = _get_jit_options(math, allocates) | ({"inline": "always"} if inline else {})

    def compile_cached(function: Callable[..., Any]) -> Any:
        # Numba's cache key covers neither the callees' files nor the options.
        function.__qualname__ += f"_{zlib.crc32(f'{math} {allocates}'.encode(), _compute_digest(dependencies)):08x}"
        dispatcher: Any = numba.njit(**options)(function)
        with suppress(RuntimeError, OSError):  # without a writable directory, each process compiles the kernel
            dispatcher._cache = _KernelCache(function)
        KERNELS[get_kernel_name(dispatcher)] = dispatcher
        return dispatcher

    return compile_cached


def get_kernel_name(dispatcher: Any) -> str:
    """Get a name that identifies a kernel across processes.

    :param dispatcher: the kernel
    :return: its module and qualified name, which ends in the digest of its dependencies
    """
    return f"{dispatcher.py_func.__module__}.{dispatcher.py_func.__qualname__}"


def compiled_form(function: Callable[..., Any]) -> Compiler:
    """Create a decorator that registers a function's implementation for kernels. It is cached with its callers.

    :param function: the Python function that kernels call
    :return: the decorator, as from ``numba.extending.overload``
    """
    return overload(function, jit_options=_get_jit_options("exact", allocates=False))


class _KernelCache(caching.FunctionCache):
    """A cache with one checksummed file for each signature and CPU type.

    Numba's own index assigns numbered data files without a lock, so concurrent processes can overwrite each other's
    machine code. Here the key determines the file name, and there is no index.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        path, key = self._locate_entry(sig, target_context.codegen())
        with suppress(Exception):  # an unreadable entry is a cache miss, and is then overwritten
            contents = path.read_bytes()
            checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
            if checksum == hashlib.sha256(payload).digest():
                stored_key, compile_result = pickle.loads(payload)
                if stored_key == key:
                    result = self._impl.rebuild(target_context, compile_result)
                    # Numba omits this, so a caller that is compiled now would be cached without these initializers.
                    result.library._reload_init.update(result.reload_init or ())
                    return result
        _announce_compilation()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        if self._impl.check_cachable(data):
            path, key = self._locate_entry(sig, data.codegen)
            payload = serialize.dumps((key, self._impl.reduce(data)))
            with suppress(OSError), atomic_write(path) as file:
                file.write(hashlib.sha256(payload).digest() + payload)

    def _locate_entry(self, signature: Any, codegen: Any) -> tuple[Path, tuple[Any, ...]]:
        """Return the entry's path and key. The path omits the source's stamp, so that an edit reuses the file."""
        key = numba.__version__, *self._index_key(signature, codegen)
        name = f"{self._impl.filename_base}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"
        return Path(self.cache_path, name), (*key, self._cache_file._source_stamp)


@cache
def _announce_compilation() -> None:
    logging.getLogger(__package__).warning("sb3_accelq is compiling its kernels. Later runs load them from a cache.")


def _get_jit_options(math: str, allocates: bool) -> Any:
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "fastmath": _FAST_MATH[math]}
    return options if allocates else options | {"_nrt": False}


@cache
def _compute_digest(dependencies: tuple[str, ...]) -> int:
    """Checksum this file, and the relative path and contents of each source file in ``dependencies``."""
    digest = zlib.crc32(Path(__file__).read_bytes(), bool(numba.config.BOUNDSCHECK))  # type: ignore[attr-defined]
    for dependency in dependencies:
        root = _PACKAGE_DIRECTORY / dependency
        if not (sources := sorted(path for path in (root, *root.rglob("*.py")) if path.is_file())):
            raise FileNotFoundError(f"The kernel dependency {dependency!r} matches no Python source file at {root}")
        for path in sources:
            name = path.relative_to(_PACKAGE_DIRECTORY).as_posix()
            digest = zlib.crc32(b"\0%b\0%b" % (name.encode(), path.read_bytes()), digest)
    return digest


kernel = compiler()
