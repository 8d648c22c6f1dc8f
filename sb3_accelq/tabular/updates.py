"""The update rules of `tabular.learn`. Each maps (S, A) Q-values and a batch to the next (S, A) Q-values."""

from collections.abc import Callable

import numpy as np

from sb3_accelq.fixed_point import MomentumStep, SafeguardedMomentumStep, compute_sup_norm, create_iterate
from sb3_accelq.tabular.empirical_model import EmpiricalModel
from sb3_accelq.tabular.mdp import compute_state_values
from sb3_accelq.tabular.sampler import Batch
from sb3_accelq.tabular.solver import solve

Update = Callable[[np.ndarray, Batch], np.ndarray]


class AcceleratedQ:
    """Eq. 9 of the momentum paper, with the empirical Bellman operator.

    :param model: the model that accumulates the batches
    :param step_rule: the momentum rule
    """

    def __init__(self, model: EmpiricalModel, step_rule: MomentumStep) -> None:
        self.model, self.step_rule = model, step_rule

    def __call__(self, q: np.ndarray, batch: Batch) -> np.ndarray:
        values = compute_state_values(q)
        old_proposal = self.model.compute_q_values(values, q)
        self.model.add_batch(batch)
        proposal = self.model.compute_q_values(values, q)
        if isinstance(self.step_rule, SafeguardedMomentumStep):
            self.step_rule.envelope.widen(compute_sup_norm(proposal - old_proposal))
        with np.errstate(over="ignore", invalid="ignore"):
            return self.step_rule.compute_next_point(create_iterate(q, proposal))


class AndersonQ:
    """Up to ten Anderson steps per batch. The history is reset each time, because it is valid for one operator only.

    :param model: the model that accumulates the batches
    """

    def __init__(self, model: EmpiricalModel) -> None:
        self.model = model

    def __call__(self, q: np.ndarray, batch: Batch) -> np.ndarray:
        self.model.add_batch(batch)
        return solve(self.model.to_mdp(), self.model.gamma, "anderson", max_iterations=10, initial_q=q).q


class DoubleQ:
    """Double Q-learning (van Hasselt): each of two tables selects the action, and the other evaluates it.

    :param models: two models, each of which receives a random half of the samples
    :param tau: step size
    :param rng: the generator that splits the samples
    """

    def __init__(self, models: list[EmpiricalModel], tau: float, rng: np.random.Generator) -> None:
        self.models, self.tau, self.rng = models, tau, rng
        self.tables = np.zeros((2, *models[0].shape))

    def __call__(self, q: np.ndarray, batch: Batch) -> np.ndarray:
        table_indices = self.rng.integers(2, size=len(batch.pair))
        for index, (model, table, other) in enumerate(zip(self.models, self.tables, self.tables[::-1], strict=True)):
            model.add_batch(Batch(*(column[table_indices == index] for column in batch)))
            values = other[np.arange(len(table)), table.argmax(axis=1)]
            table += self.tau * (model.compute_q_values(values, table) - table)
        return self.tables.mean(axis=0)


class SpeedyQ:
    """Speedy Q-learning (Azar et al.): `Q += a (T Q_previous - Q) + (1 - a) (T Q - T Q_previous)`.

    The step size is `a = 1 / n` at a pair's n-th update.

    :param model: the model that accumulates the batches
    """

    def __init__(self, model: EmpiricalModel) -> None:
        self.model = model
        self._previous_q, self._update_counts = np.zeros((2, *model.shape))

    def __call__(self, q: np.ndarray, batch: Batch) -> np.ndarray:
        self.model.add_batch(batch)
        self._update_counts += self.model.visited_mask
        step_size = 1 / np.maximum(self._update_counts, 1)
        new, old = (self.model.compute_q_values(compute_state_values(table), q) for table in (q, self._previous_q))
        self._previous_q = q
        return q + step_size * (old - q) + (1 - step_size) * (new - old)
