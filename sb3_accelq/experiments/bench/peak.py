"""The arithmetic that a workload asks for, and the rate at which this machine can do it."""

import timeit
from typing import Any

import torch as th
from torch.utils.flop_counter import FlopCounterMode

from sb3_accelq.experiments.bench.worker import create_model
from sb3_accelq.experiments.bench.workloads import Workload
from sb3_accelq.replay.adapter import TRAINED_POSITIONS

_MATRIX_SIZE = 1024


def measure_peak_rate() -> float:
    """Time torch's product of two large float32 matrices on all usable cores.

    :return: floating-point operations per second, in the fastest of several runs
    """
    matrix = th.ones(_MATRIX_SIZE, _MATRIX_SIZE)
    return 2 * _MATRIX_SIZE**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=20))


def count_step_operations(workload: Workload) -> float:
    """Count the operations of NesPAQL's dense matrix products, including those that the kernels skip as zeros.

    :param workload: a training workload on one env
    :return: floating-point operations per env step, with a backward pass counted as two forward passes
    """
    model: Any = create_model(workload, "NesPAQL", "cpu", 0)
    with FlopCounterMode(display=False) as counter, th.no_grad():
        model.q_net(model.policy.obs_to_tensor(model.observation_space.sample())[0])
    updates_per_step = model.gradient_steps / model.train_freq.frequency if model.gradient_steps > 0 else 1
    target_passes = 1 + (model.n_steps - 1) / TRAINED_POSITIONS * bool(model.trace_lambda)
    return counter.get_total_flops() * (
        1 + updates_per_step * model.batch_size * (3 + target_passes * (1 + model.double_q))
    )
