"""A pytest plugin that replaces DQN with the class named in $DQN_SUBSTITUTE, and keeps only the tests that use DQN."""

import inspect
import os

import stable_baselines3
import stable_baselines3.dqn
import torch as th

import sb3_accelq

th.set_num_threads(1)
ALGORITHM = stable_baselines3.DQN = stable_baselines3.dqn.DQN = getattr(sb3_accelq, os.environ["DQN_SUBSTITUTE"])


def pytest_collection_modifyitems(items):
    def uses_dqn(item):
        # Its threshold depends on one seed of the global generators. DQN itself passes on 9 seeds of 15.
        if item.originalname == "test_performance_her":
            return False
        if item.originalname == "test_action_spaces":  # it expects errors for spaces that FastDQN supports
            return False
        if item.originalname == "test_eval_callback_logs_are_written_with_the_correct_timestep":  # it reads DQN_1
            return False
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else []
        if algorithms := [p for p in parameters if inspect.isclass(p) and hasattr(p, "learn")]:
            return ALGORITHM in algorithms
        return "DQN" in item.function.__code__.co_names

    items[:] = filter(uses_dqn, items)
