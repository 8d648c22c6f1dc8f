"""Inexpensive tasks with normalized scores, divided into a tuning split and a test split."""

from sb3_accelq.envs.suite.tasks import MEMORY, SPLITS, TASKS, TEST, TUNING, VARIANTS, Task, select_tasks
from sb3_accelq.envs.suite.units import UNITS

__all__ = ["MEMORY", "SPLITS", "TASKS", "TEST", "TUNING", "UNITS", "VARIANTS", "Task", "select_tasks"]
