"""Worker threads run every task once, do not affect results, and respect the thread and affinity limits."""

import multiprocessing
import os
import threading

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import IMAGE, NoiseEnv, get_parameter_vector
from numba import njit

from sb3_accelq import FastDQN
from sb3_accelq.kernels import task_queue, thread_pool


@pytest.fixture
def set_thread_limits(monkeypatch):
    def set_limits(count, cores=64):
        monkeypatch.setattr(th, "get_num_threads", lambda: count)
        monkeypatch.setattr(thread_pool, "count_usable_cores", lambda: cores)

    monkeypatch.setattr(thread_pool, "_MIN_CPU_FRACTION", 0)  # concurrent test processes would trigger the backoff
    return set_limits


def train_weights(policy, space, batch_size, net_arch):
    policy_kwargs = {"net_arch": net_arch, "layer_norm": True}
    settings = {"batch_size": batch_size, "buffer_size": 300, "double_q": True, "policy_kwargs": policy_kwargs}
    model = FastDQN(policy, NoiseEnv(space), seed=0, **settings).learn(220)
    assert type(model.learner).__name__ == "FusedLearner"
    return get_parameter_vector(model.q_net)


MLP = "MlpPolicy", spaces.Box(-1, 1, (37,)), 200, [200, 131]
GRID = "AutoPolicy", spaces.Box(-1, 1, (9, 9, 6)), 75, [40]


@pytest.mark.bounds
@pytest.mark.parametrize(
    "case", [MLP, (*MLP[:2], 20, [600, 600]), ("CnnPolicy", IMAGE, 9, []), ("CnnPolicy", IMAGE, 70, []), GRID]
)
def test_weights_independent_of_thread_count(set_thread_limits, case):
    expected = train_weights(*case)
    for count in (2, 5):
        set_thread_limits(count)
        np.testing.assert_array_equal(train_weights(*case), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_forked_child_matches_parent(set_thread_limits):
    set_thread_limits(2)
    expected = train_weights(*MLP)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(train_weights, MLP).get(120), expected)


@pytest.mark.parametrize(("count", "cores", "work"), [(1, 8, 10**9), (8, 1, 10**9), (8, 8, 64 * 64 * 128)])
def test_get_task_queue_serial_cases(set_thread_limits, count, cores, work):
    set_thread_limits(count, cores)
    assert thread_pool.get_task_queue(work) is thread_pool.SERIAL_QUEUE


@task_queue.parallel_task
def _count_call(index, call_counts, fail_at):
    call_counts[index] += np.linspace(0, 1, 20_000).sum() > 0
    if index == fail_at:
        raise MemoryError


@njit(nogil=True)
def _run_tasks(queue, call_counts, fail_at):
    _count_call(queue, len(call_counts), (call_counts, fail_at))


def test_tasks_run_once_and_propagate_errors(set_thread_limits):
    set_thread_limits(4)
    call_counts = np.zeros((3, 17), np.int64)

    def submit_tasks(counts):
        for _ in range(200):
            _run_tasks(thread_pool.get_task_queue(10**9), counts, -1)

    callers = [threading.Thread(target=submit_tasks, args=[counts]) for counts in call_counts]
    for action in ("start", "join"):
        for caller in callers:
            getattr(caller, action)()
    assert (call_counts == 200).all()
    for fail_at in (0, 16) * 20:
        with pytest.raises(MemoryError):
            _run_tasks(thread_pool.get_task_queue(10**9), call_counts[0], fail_at)


@pytest.mark.parametrize("parallel_seconds", [1, 3])
def test_autotuner_selects_faster_mode(monkeypatch, parallel_seconds):
    tuner, clock = thread_pool.ParallelismAutotuner(), [0]
    monkeypatch.setattr(thread_pool.time, "perf_counter", lambda: clock[0])
    for step in range(3 * tuner.INTERVAL):
        tuner.begin_step()
        clock[0] += parallel_seconds if tuner.is_parallel else 2
        tuner.end_step()
        assert step % tuner.INTERVAL < 2 * tuner.SAMPLE_COUNT or tuner.is_parallel == (parallel_seconds < 2)
