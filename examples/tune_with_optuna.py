"""Tune NesPAQL with Optuna for sample efficiency and final return.

    python examples/tune_with_optuna.py --env Acrobot-v1 --steps 20000 --trials 60

The search space is centered on the defaults. Several processes can share one `--storage` file.
"""

import argparse

import gymnasium as gym
import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

from sb3_accelq import DivergenceError, NesPAQL

FIRST_SEED = 1000  # disjoint from the default seeds of `sb3-accelq compare`
N_EVALUATIONS, N_FINAL_EPISODES = 8, 30


def sample_hyperparams(trial):
    """Sample a configuration.

    :param trial: the Optuna trial
    :return: keyword arguments of NesPAQL
    """
    learning_rate = trial.suggest_float("learning_rate", 6e-4, 6e-3, log=True)
    return {
        "learning_rate": LinearSchedule(learning_rate, learning_rate / 10, 1.0),
        "gamma": 1 - trial.suggest_float("one_minus_gamma", 0.003, 0.03, log=True),
        "n_steps": trial.suggest_int("n_steps", 2, 12, log=True),
        "advantage_learning": trial.suggest_float("advantage_learning", 0, 0.9),
        "gradient_steps": trial.suggest_categorical("gradient_steps", [4, 8]),
        "exploration_fraction": trial.suggest_float("exploration_fraction", 0.01, 0.2, log=True),
        "policy_kwargs": {"net_arch": [trial.suggest_categorical("width", [64, 128])] * 2},
    }


def evaluate_trial(trial, env_id, steps):
    """Train and score one configuration.

    :param trial: the Optuna trial
    :param env_id: a Gymnasium id
    :param steps: number of training steps
    :return: average of the final return and the mean training-time return, which is clipped at the reward threshold
    """
    seed, threshold = FIRST_SEED + trial.number, gym.spec(env_id).reward_threshold or np.inf
    env, eval_env = make_vec_env(env_id, seed=seed), make_vec_env(env_id, seed=seed + 10_000)
    returns = []

    def report_evaluation(*_):
        returns.append(min(eval_callback.last_mean_reward, threshold))
        trial.report(np.mean(returns), len(returns))
        if trial.should_prune():
            raise optuna.TrialPruned
        return True

    eval_freq = max(steps // N_EVALUATIONS, 1)
    eval_callback = EvalCallback(eval_env, None, ConvertCallback(report_evaluation), 5, eval_freq, verbose=0)
    try:
        model = NesPAQL("MlpPolicy", env, seed=seed, **sample_hyperparams(trial)).learn(steps, eval_callback)
    except DivergenceError as error:
        raise optuna.TrialPruned(str(error)) from error
    final_return, _ = evaluate_policy(model, eval_env, N_FINAL_EPISODES)
    trial.set_user_attr("returns", np.round([*returns, final_return], 2).tolist())
    return (np.mean(returns) + final_return) / 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--storage", help="journal file that stores the study")
    args = parser.parse_args()
    storage = args.storage and optuna.storages.JournalStorage(JournalFileBackend(args.storage))
    sampler = optuna.samplers.TPESampler(seed=None if storage else 0)  # workers of one study need different seeds
    pruner = optuna.pruners.MedianPruner(n_warmup_steps=N_EVALUATIONS // 2)
    study = optuna.create_study(
        storage=storage, sampler=sampler, pruner=pruner, study_name=args.env, direction="maximize", load_if_exists=True
    )
    study.optimize(lambda trial: evaluate_trial(trial, args.env, args.steps), args.trials)
    print(f"Best score: {study.best_value:.1f} with {study.best_params}")
