"""Memory available to this process under system, cgroup and Slurm limits."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

PROC_CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: mount directory, limit file, usage file, and the statistics of reclaimable memory.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def get_available_bytes() -> int:
    """Get the memory that this process can still allocate.

    :return: the minimum, in bytes, over the system, the cgroups and the Slurm job
    """
    return max(min(psutil.virtual_memory().available, *_read_cgroup_headroom(), *_read_slurm_headroom(), 2**63), 0)


def _read_cgroup_headroom() -> Iterator[int]:
    for line in PROC_CGROUP_FILE.read_text().splitlines() if PROC_CGROUP_FILE.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit, usage, cache_keys = _CGROUP_FILES[controller]
            cgroup = Path(path.lstrip("/"))  # the limits of its ancestors also apply
            for group in (CGROUP_ROOT / mount / node for node in (cgroup, *cgroup.parents)):
                if os.access(group / limit, os.R_OK) and (quota := (group / limit).read_text().strip()) != "max":
                    lines = (group / "memory.stat").read_text().splitlines() if (group / "memory.stat").exists() else []
                    cached = sum(int(size) for name, size in map(str.split, lines) if name in cache_keys)
                    yield int(quota) - int((group / usage).read_text()) + cached


def _read_slurm_headroom() -> Iterator[int]:
    """Slurm may enforce its limit by polling, with no cgroup."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu:
        yield megabytes * 2**20 - psutil.Process().memory_info().rss
