"""Script that fits d3rlpy's BC, CQL and IQL to `dataset.npz` in a directory, and writes their policies there.

d3rlpy pins a different Gymnasium version, so the script runs in a separate interpreter and does not import sb3_accelq.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import d3rlpy
import numpy as np
import torch
from d3rlpy import algos, preprocessing

EPOCH_LENGTH = 20  # gradient steps between checks of the time limit


def create_configs(is_discrete: bool) -> dict[str, Any]:
    """Configure the algorithms. d3rlpy has no IQL for discrete actions.

    :param is_discrete: whether the actions are discrete
    :return: the configs by name
    """
    scalers: dict[str, Any] = {"observation_scaler": preprocessing.StandardObservationScaler()}
    rewards = {"reward_scaler": preprocessing.StandardRewardScaler()}
    if is_discrete:  # the default learning_rate and target_update_interval are intended for millions of updates
        cql = algos.DiscreteCQLConfig(learning_rate=3e-4, target_update_interval=250, **scalers, **rewards)
        return {"BC": algos.DiscreteBCConfig(**scalers), "CQL": cql}
    scalers["action_scaler"] = preprocessing.MinMaxActionScaler()
    return {
        "BC": algos.BCConfig(**scalers),
        "CQL": algos.CQLConfig(actor_learning_rate=3e-4, **scalers, **rewards),
        "IQL": algos.IQLConfig(**scalers, **rewards),
    }


if __name__ == "__main__":
    directory, (n_updates, time_limit, seed) = Path(sys.argv[1]), map(int, sys.argv[2:])
    columns, costs = dict(np.load(directory / "dataset.npz")), {}
    is_discrete = columns["actions"].dtype.kind == "i"
    space = d3rlpy.ActionSpace.DISCRETE if is_discrete else d3rlpy.ActionSpace.CONTINUOUS
    dataset = d3rlpy.dataset.MDPDataset(**columns, action_space=space)
    torch.optim.Adam([torch.zeros(1)])  # its first use imports for seconds, which the timing must omit
    for name, config in create_configs(is_discrete).items():
        d3rlpy.seed(seed)
        learner, start_time = config.create("cpu"), time.process_time()
        logger = d3rlpy.logging.NoopAdapterFactory()
        options = {"logger_adapter": logger, "show_progress": False, "save_interval": n_updates}
        for _ in learner.fitter(dataset, n_updates, EPOCH_LENGTH, **options):
            if time.process_time() - start_time > time_limit:
                break
        costs[name] = time.process_time() - start_time, learner.grad_step
        learner.save_policy(str(directory / f"{name}.pt"))
    (directory / "costs.json").write_text(json.dumps(costs))
