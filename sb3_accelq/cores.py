"""CPU cores available to this process."""

import os


def count_usable_cores() -> int:
    """Count the cores that this process may run on.

    :return: the size of its affinity mask, or the machine's core count on platforms without one
    """
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
