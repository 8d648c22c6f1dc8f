"""The counters, schedules and flags of a run, apart from SB3's own attributes and the trainer's state."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch as th

from sb3_accelq.dqn.collection.exploration import ExplorationPlan


@dataclass
class FitRecord:
    """What `fit` leaves for later calls. The names of the fields are part of the saved format."""

    # The rows of all logs so far, in order. See `offline.split.hash_steps`.
    trained_hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))
    held_out_hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))
    conservative_term: tuple[float, float] | None = None  # its weight and margin at the end of the last call
    last_update: int = 0  # `_n_updates` at the end of that call


@dataclass
class RunState:
    """What a model must remember to continue a run."""

    exploration_plan: ExplorationPlan | None = None
    nonzero_reward_count: int = 0
    offline_step_count: int = 0  # transitions added by `fit`
    previous_step_count: int = 0  # steps of this run before `num_timesteps` was last reset
    extension_start: int | None = None  # `num_timesteps` at the start of a call that extends the run
    default_n_steps: int | None = None  # None if the user chose `n_steps`
    use_masking: bool = True
    trained_with_masks: bool = False
    history_state: np.ndarray | None = None  # of a recurrent policy, before it reads `_last_obs`
    fit_record: FitRecord = field(default_factory=FitRecord)
    fit_loop: Any = None  # the `FitLoop` of a running `fit` call, which is not saved
    # These two come from a file, and are kept until the run continues.
    loaded_global_rngs: dict[str, Any] | None = None
    loaded_inputs: dict[str, Any] | None = None

    @cached_property
    def rng(self) -> np.random.Generator:
        """The model's own generator, which models in other threads don't disturb. It follows NumPy's global seed."""
        return np.random.default_rng(np.random.randint(2**31))

    @property
    def prior_step_count(self) -> int:
        """Transitions that count toward the warm-up and the exploration, but not in `num_timesteps`."""
        return self.offline_step_count + self.previous_step_count

    def plan_exploration(self, fraction: float, step: int, total_steps: int) -> None:
        """Make an exploration plan, unless there is one for this fraction.

        :param fraction: the model's `exploration_fraction`
        :param step: the current env step
        :param total_steps: the step at which the run ends
        """
        if self.exploration_plan is None or self.exploration_plan.fraction != fraction:
            self.exploration_plan = ExplorationPlan(fraction, total_steps) if total_steps > step else None

    def extend_run(self, horizon: int, step: int, resets_step_count: bool) -> None:
        """Treat a `learn` call as a further part of one run.

        :param horizon: the model's `schedule_horizon`
        :param step: `num_timesteps` before the call
        :param resets_step_count: whether the call resets `num_timesteps`
        """
        self.previous_step_count += step * resets_step_count
        self.extension_start = 0 if resets_step_count else step
        if (plan := self.exploration_plan) is not None:
            self.exploration_plan = plan._replace(total_steps=max(plan.total_steps, horizon))

    def compute_progress_remaining(self, horizon: int, step: int, total_steps: int) -> float:
        """Compute the argument of the learning rate's schedule during a call that extends the run.

        It falls over the whole run, and also to 0 over the call's last quarter, so that each call ends annealed.

        :param horizon: the model's `schedule_horizon`
        :param step: the current `num_timesteps`
        :param total_steps: its value at the call's end
        :return: a number from 1 to 0
        """
        of_call = max(total_steps - step, 0) / max(total_steps - (self.extension_start or 0), 1)
        of_run = 1 - (self.previous_step_count + step) / max(self.previous_step_count + total_steps, horizon, 1)
        return max(of_run, 0.0) * min(4 * of_call, 1.0)

    def resume_global_rngs(self, numpy: bool, torch: bool) -> None:
        """Restore the global generators from a loaded file, once.

        :param numpy: whether to restore NumPy's, from which a custom buffer samples
        :param torch: whether to restore torch's, from which dropout samples
        """
        saved, self.loaded_global_rngs = self.loaded_global_rngs, None
        if saved and numpy:
            np.random.set_state(saved["numpy"])
        if saved and torch:
            th.set_rng_state(th.tensor(saved["torch"]))

    def state_dict(self) -> dict[str, Any]:
        """Export the state. Its keys are part of the saved format.

        :return: plain data and NumPy arrays
        """
        global_rngs = self.loaded_global_rngs or {"numpy": np.random.get_state(), "torch": th.get_rng_state().numpy()}
        return {
            "rng": self.rng.bit_generator.state,
            "global_generators": global_rngs,
            "exploration_plan": list(self.exploration_plan or ()),
            "nonzero_reward_count": self.nonzero_reward_count,
            "offline_step_count": self.offline_step_count,
            "previous_step_count": self.previous_step_count,
            "extension_start": self.extension_start,
            "default_n_steps": self.default_n_steps,
            "use_masking": self.use_masking,
            "trained_with_masks": self.trained_with_masks,
            "history_state": self.history_state,
            "fit_record": dict(vars(self.fit_record)),
        }

    def load_state_dict(self, state: dict[str, Any], restores_rngs: bool) -> None:
        """Restore the state.

        :param state: the result of `state_dict`, and the "inputs" of a model's file
        :param restores_rngs: whether to continue the saved random sequences
        """
        self.exploration_plan = ExplorationPlan(*state["exploration_plan"]) if state["exploration_plan"] else None
        self.nonzero_reward_count, self.offline_step_count = state["nonzero_reward_count"], state["offline_step_count"]
        self.use_masking, self.trained_with_masks = state["use_masking"], state["trained_with_masks"]
        self.default_n_steps, self.loaded_inputs = state["default_n_steps"], state["inputs"]
        self.previous_step_count, self.extension_start = state["previous_step_count"], state["extension_start"]
        self.fit_record, self.history_state = FitRecord(**state.get("fit_record", {})), state.get("history_state")
        if restores_rngs and state["rng"]:
            self.rng.bit_generator.state, self.loaded_global_rngs = state["rng"], state["global_generators"]
