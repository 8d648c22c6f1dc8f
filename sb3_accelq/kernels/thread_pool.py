"""Worker threads for the task queue. They sleep when the queue is empty, and back off when the CPU is contended."""

import math
import os
import threading
import time
from statistics import median

import numpy as np
import torch as th

from sb3_accelq.cores import count_usable_cores
from sb3_accelq.kernels.task_queue import QUEUE_SIZE, WORKER_COUNT, run_worker

MIN_PARALLEL_WORK = 2_000_000  # multiplications per pass, below which a second thread would mostly spin
MAX_BACKGROUND_WORK = 5_000_000
_IDLE_TIMEOUT, _TIME_SLICE = 1e-3, 1e-2  # seconds without a task before a worker sleeps, and between contention checks
_MIN_CPU_FRACTION = 0.75  # a worker with less CPU time per wall time is competing with another thread
_MIN_BACKOFF, _MAX_BACKOFF = 0.02, 1.0  # seconds

SERIAL_QUEUE = np.zeros(QUEUE_SIZE, np.int64)  # has no workers, so the caller runs every task


class ThreadPool:
    """Daemon threads, started on demand, that run the tasks of one queue."""

    def __init__(self) -> None:
        self.queue = th.zeros(QUEUE_SIZE, dtype=th.int64, device="cpu").numpy()  # torch aligns to cache lines
        self._wake_events: list[threading.Event] = []  # one per worker, which clears it before sleeping
        self._spawn_lock = threading.Lock()

    def wake_workers(self, count: int) -> None:
        """Wake worker threads, and start those that do not exist yet.

        :param count: number of workers, excluding the calling thread
        """
        if len(self._wake_events) < count:
            with self._spawn_lock:
                while len(self._wake_events) < count:
                    self._wake_events.append(event := threading.Event())
                    threading.Thread(target=self._run_loop, args=[event], name="sb3_accelq worker", daemon=True).start()
        for event in self._wake_events[:count]:
            if not event.is_set():
                self.queue[WORKER_COUNT] = count
                event.set()

    def _run_loop(self, wake_event: threading.Event) -> None:
        backoff_seconds, wall_seconds, cpu_seconds = _MIN_BACKOFF, 0.0, 0.0
        while wake_event.wait():
            cpu_start = time.thread_time()
            elapsed, is_idle = run_worker(self.queue, _IDLE_TIMEOUT, _TIME_SLICE)
            wall_seconds, cpu_seconds = wall_seconds + elapsed, cpu_seconds + time.thread_time() - cpu_start
            if is_idle:
                wake_event.clear()
            if wall_seconds >= 2 * _TIME_SLICE:
                is_contended = cpu_seconds < _MIN_CPU_FRACTION * wall_seconds
                time.sleep(backoff_seconds * is_contended)
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF) if is_contended else _MIN_BACKOFF
                wall_seconds = cpu_seconds = 0.0


_pool = ThreadPool()
if hasattr(os, "register_at_fork"):  # a forked child inherits no threads
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def get_task_queue(work: int) -> np.ndarray:
    """Select the task queue for a computation, and wake as many workers as its size justifies.

    :param work: number of multiplications
    :return: (QUEUE_SIZE,) the pool's queue, or SERIAL_QUEUE if the work is small or only one thread is allowed
    """
    if work < MIN_PARALLEL_WORK:
        return SERIAL_QUEUE
    thread_count = min(th.get_num_threads(), count_usable_cores(), math.isqrt(4 * work // MIN_PARALLEL_WORK))
    if thread_count < 2:
        return SERIAL_QUEUE
    _pool.wake_workers(thread_count - 1)
    return _pool.queue


def get_background_queue(work: int) -> np.ndarray:
    """Select the task queue for a background task, and wake a worker.

    :param work: number of multiplications in one of the task's passes
    :return: (QUEUE_SIZE,) SERIAL_QUEUE if only one thread is allowed, or if dividing each pass would be faster
    """
    if work > MAX_BACKGROUND_WORK or th.get_num_threads() < 2 or count_usable_cores() < 2:
        return SERIAL_QUEUE
    _pool.wake_workers(1)
    return _pool.queue


class ParallelismAutotuner:
    """Decide by timing whether the backward pass and the Adam step should use worker threads.

    If they do, the weights move between the cores' caches at every step, which on some processors costs more than it
    saves. Every INTERVAL steps, SAMPLE_COUNT steps are timed in each mode, and `is_parallel` is set to the faster one.
    """

    SAMPLE_COUNT, INTERVAL = 12, 500

    def __init__(self) -> None:
        self.is_parallel, self._step, self._start_time = True, 0, 0.0
        self._durations: list[float] = []

    def begin_step(self) -> None:
        """Start timing a gradient step."""
        self._start_time = time.perf_counter()

    def end_step(self, count: int = 1) -> None:
        """Stop timing, and update `is_parallel`.

        :param count: number of gradient steps since `begin_step`
        """
        self._step = step = self._step % self.INTERVAL + 1
        if step <= 2 * self.SAMPLE_COUNT:
            self._durations.append((time.perf_counter() - self._start_time) / count)
            if step == self.SAMPLE_COUNT:
                self.is_parallel = not self.is_parallel
            elif step == 2 * self.SAMPLE_COUNT:
                self.is_parallel ^= median(self._durations[: step // 2]) < median(self._durations[step // 2 :])
                self._durations.clear()
