"""The on-disk cache of compiled kernels. A new dispatcher has no compiled code, so it acts as a new process."""

import errno
import os
import subprocess
import sys
import types

import numba
import pytest
from numba.core import caching, codegen

from sb3_accelq import compilation


def double(value):
    return 2 * value


def create_kernel(**options):
    return compilation.compiler(**options)(types.FunctionType(double.__code__, globals()))


def is_cached(value, **options):
    kernel = create_kernel(**options)
    assert kernel(value) == 2 * value
    return bool(kernel.stats.cache_hits)


def list_files(directory):
    return {path for path in directory.rglob("*") if path.is_file()}


def compute_digest(*dependencies):
    return compilation._compute_digest.__wrapped__(dependencies)


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def test_damaged_entry_is_replaced(tmp_path):
    assert not is_cached(1)
    (path,) = list_files(tmp_path)
    contents = path.read_bytes()
    flipped = bytearray(contents)
    flipped[len(contents) // 2] ^= 1
    for damaged in (b"", contents[:-9], flipped):
        path.write_bytes(damaged)
        assert not is_cached(1) and is_cached(1)


LINKED_KERNELS = """
import sys
from sb3_accelq.compilation import kernel
from sb3_accelq.kernels.linking import call_kernel

@kernel
def inner(value):
    return value + 1

@kernel
def middle(value):
    return call_kernel(inner, (value,))

@kernel
def outer(value):
    return 2 * middle(value)

print(globals()[sys.argv[1]](1))
"""


def test_caller_of_cached_kernel_links_in_later_process(tmp_path):
    (script := tmp_path / "linked.py").write_text(LINKED_KERNELS)
    outputs = [subprocess.check_output([sys.executable, script, name]) for name in ("middle", "outer", "outer")]
    assert list(map(int, outputs)) == [2, 4, 4]


def test_failed_write_is_ignored(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert not is_cached(1) and not list_files(tmp_path)
    monkeypatch.setattr(os, "makedirs", fail)
    assert not is_cached(1)


def test_signatures_cpus_and_options_have_separate_entries(tmp_path, monkeypatch):
    assert not is_cached(1)
    (integer_path,) = list_files(tmp_path)
    integer_entry = integer_path.read_bytes()
    assert not is_cached(1.5)
    (float_path,) = list_files(tmp_path) - {integer_path}
    assert not is_cached(1, math="fast")
    with monkeypatch.context() as patch:
        patch.setattr(codegen.JITCPUCodegen, "magic_tuple", lambda _: ("triple", "other CPU", "features"))
        assert not is_cached(1)
    assert len(list_files(tmp_path)) == 4 and integer_path.read_bytes() == integer_entry
    assert is_cached(1) and is_cached(1.5)
    float_path.write_bytes(integer_entry)
    assert not is_cached(1.5)


def test_source_change_invalidates_entry(tmp_path, monkeypatch):
    assert not is_cached(1)
    monkeypatch.setattr(caching.UserProvidedCacheLocator, "get_source_stamp", lambda _: "edited")
    assert not is_cached(1) and len(list_files(tmp_path)) == 1


def test_other_packages_keep_numba_cache():
    assert type(numba.njit(cache=True)(double)._cache) is caching.FunctionCache


def test_digest_covers_subdirectories_and_names(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "_PACKAGE_DIRECTORY", tmp_path)
    (path := tmp_path / "outer/inner/a.py").parent.mkdir(parents=True)
    for dependency in ("missing", "missing.py", "outer"):
        with pytest.raises(FileNotFoundError, match=dependency):
            compute_digest(dependency)
    path.write_text("x = 1")
    digests = [compute_digest("outer")]
    path.write_text("x = 2")
    digests.append(compute_digest("outer"))
    path.rename(path.with_name("b.py"))
    digests.append(compute_digest("outer"))
    path.write_text("x = 3")
    assert len(set(digests)) == 3 and compute_digest("outer/inner/b.py") == digests[-1] != compute_digest("outer")
