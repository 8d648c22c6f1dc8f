"""Train NesPAQL on Acrobot, and print the greedy policy's mean return during training."""

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_accelq import NesPAQL

ENV_ID, N_STEPS, EVAL_FREQ = "Acrobot-v1", 20_000, 2_500


class ReportCallback(BaseCallback):
    """Print the mean return of 10 evaluation episodes every `EVAL_FREQ` steps."""

    def _on_training_start(self):
        self.eval_env = make_vec_env(ENV_ID, 10, seed=1)

    def _on_step(self):
        if self.num_timesteps == 1 or self.num_timesteps % EVAL_FREQ == 0:
            mean_return, _ = evaluate_policy(self.model, self.eval_env, n_eval_episodes=10)
            print(f"step {self.num_timesteps:>6,}  return {mean_return:6.0f}  {'#' * round((mean_return + 500) / 10)}")
        return True


print(f"{ENV_ID}: -500 is the minimum return, -100 is solved. The first run also compiles the kernels.")
model = NesPAQL("MlpPolicy", ENV_ID, device="cpu", seed=0)
model.learn(N_STEPS, ReportCallback(), progress_bar=True)
