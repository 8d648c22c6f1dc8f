"""Every migration of a saved model: from stock DQN, from formats 1 to 3, and from pickles of version 0.5.0.

This is the only module that knows former attribute names and module paths.
"""

import pkgutil
import sys
import warnings
from types import ModuleType
from typing import Any

from stable_baselines3.common.vec_env.patch_gym import _convert_space
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_accelq.dqn.networks.q_network import ExtendedQNetwork
from sb3_accelq.dqn.networks.value_heads import DuelingHead
from sb3_accelq.dqn.serialization.inputs import describe_inputs, describe_normalization
from sb3_accelq.dqn.sync import momentum
from sb3_accelq.dqn.sync.rule import Rule
from sb3_accelq.replay.adapter import SB3_BUFFERS
from sb3_accelq.spaces.actions import ActionEncoder
from sb3_accelq.spaces.tree import get_leaf, get_leaves

Attributes = dict[str, Any]
State = dict[str, Any]


def migrate_file(version: int, attributes: Attributes, state: State | None) -> State:
    """Convert a file's contents to the current format.

    :param version: the file's format, or 0 for stock DQN
    :param attributes: its decoded attributes, which are modified in place
    :param state: its state member, if it has one
    :return: the state. From stock DQN, its "rng" and "trainer" are None.
    """
    if state is None:
        state = _migrate_stock_dqn(attributes)
    elif version < 3:
        state = _migrate_format_2(attributes, state)
    return _migrate_format_3(attributes, state) if version < 4 else state


def migrate_optimizer_state(state: State | None, policy: DQNPolicy) -> None:
    """Drop the target network's parameters from an optimizer's state, where SB3 before 2.4 put them.

    :param state: the saved state dict, which is modified in place
    :param policy: the policy that is to load it
    """
    count = len(policy.optimizer.param_groups[0]["params"])
    if state and len((group := state["param_groups"][0])["params"]) == 2 * count:
        group["params"] = group["params"][:count]
        warnings.warn("The saved optimizer held the target network's parameters, which were dropped", stacklevel=4)


def _migrate_stock_dqn(attributes: Attributes) -> State:
    for key in attributes.keys() & {"observation_space", "action_space"}:
        attributes[key] = _convert_space(attributes[key])  # from OpenAI Gym
    attributes.get("policy_kwargs", {}).pop("device", None)
    if attributes.get("replay_buffer_class") in SB3_BUFFERS:  # it records the class that it chose
        kwargs = {key: value for key, value in attributes["replay_buffer_kwargs"].items() if key != "gamma"}
        n_steps = max(attributes.get("n_steps", 1), kwargs.pop("n_steps", 1))
        attributes.update(replay_buffer_class=None, replay_buffer_kwargs=kwargs, n_steps=n_steps)
    return {"rng": None, "seed": None, "trainer": None, "settings": {}}


def _migrate_format_2(attributes: Attributes, state: State) -> State:
    """Format 1 differs only in that its safeguard has no "spent"."""
    sync = {"coupled": state["covariance"]} if "covariance" in state else {}
    counts = [attributes.pop(key, 0) for key in ("_momentum_steps", "_momentum_accepted")]
    if "guard" in state:
        guard = [state["guard"].get(key, 0.0) for key in ("largest_reward", "envelope", "spent")]
        sync["momentum"] = {"history": state["momentum"], "guard": guard, "counts": counts}
    total_steps = attributes.pop("_first_total_timesteps", None)
    return {
        **{key: state[key] for key in ("rng", "seed", "global_generators")},
        "trainer": {
            "unsynced_updates": attributes.get("_n_updates", 0) - attributes.pop("_updates_at_sync", 0),
            "unobserved_updates": 0,
            "watchdog": [state["watchdog"]["largest_reward"], 0.0, state["watchdog"]["baseline"], 0.0],
            "sync": sync,
        },
        "exploration_plan": total_steps and [attributes.get("exploration_fraction"), total_steps],
        "settings": {},
    }


def _migrate_format_3(attributes: Attributes, state: State) -> State:
    total_steps = attributes.get("_total_timesteps")
    if "_stats_window_size" in attributes:
        attributes["stats_window_size"] = attributes.pop("_stats_window_size")
    return state | {
        "exploration_plan": state.get("exploration_plan")
        or (total_steps and [attributes.get("exploration_fraction"), total_steps]),
        "inputs": state["inputs"] if "inputs" in state else _infer_inputs(attributes),
        "nonzero_reward_count": attributes.pop("_rewards_seen", 0),
        "offline_step_count": attributes.pop("_logged_steps", 0),
        "default_n_steps": attributes.pop("_default_n_steps", 1),
        "use_masking": attributes.pop("_use_masking", True),
        "trained_with_masks": attributes.pop("_trained_with_masks", False),
        "previous_step_count": 0,
        "extension_start": None,
    }


def _infer_inputs(attributes: Attributes) -> State | None:
    """An older file does not record its env's wrappers, but its last observation shows whether they normalized."""
    seen, raw = attributes.get("_last_obs"), attributes.get("_last_original_obs")
    leaves = {} if seen is None or raw is None else get_leaves(seen)
    pairs = ((leaf, get_leaf(raw, key)) for key, leaf in leaves.items())
    if any(first.shape == second.shape and (first != second).any() for first, second in pairs):
        return {"raw": {}, "stages": [("unknown", "a VecNormalize whose statistics the file lacks")]}
    return None


def migrate_pickle(attributes: Attributes) -> tuple[State, Any]:
    """Convert the `__dict__` of a model that version 0.5.0 pickled.

    :param attributes: that dict, which is modified in place
    :return: the state without its "trainer", and the former trainer, for `migrate_pickled_trainer`
    """
    for network in attributes["policy"].modules():
        if isinstance(network, ExtendedQNetwork):
            del network.actions
            network.network_version = 1
            network.action_encoder, network.head_class = ActionEncoder(network.action_space, network.action_bins), None
            for head in (module for module in network.modules() if isinstance(module, DuelingHead)):
                del head.edges
                vars(head).update(
                    action_encoder=network.action_encoder, branch_offsets=network.action_encoder.branch_offsets
                )
    state = {
        "rng": attributes.pop("rng").bit_generator.state,
        "global_generators": attributes.pop("saved_generators", None),
        "exploration_plan": attributes.pop("exploration_plan", None),
        "inputs": attributes.pop("saved_inputs", None),
    }
    normalizer = attributes["_vec_normalize_env"]
    if normalizer is not None and normalizer is attributes["env"] and normalizer.venv is None:  # it dropped its env
        statistics = get_leaves(normalizer.obs_rms if normalizer.norm_obs else {})
        state["inputs"] = describe_inputs(None, attributes["observation_space"])
        state["inputs"]["stages"] = [describe_normalization(normalizer, key) for key in statistics]
        attributes.update(env=None, _last_obs=None)
    for name in ("is_built", "_syncs_by_steps"):
        attributes.pop(name, None)
    return _migrate_format_3(attributes, state), attributes.pop("trainer")


def migrate_pickled_trainer(trainer: Any, rule: Rule) -> State:
    """Convert the trainer of a model that version 0.5.0 pickled.

    :param trainer: the second result of `migrate_pickle`
    :param rule: the model's target update
    :return: the trainer's state dict
    """
    return {
        "unsynced_updates": trainer.unsynced_updates,
        "unobserved_updates": trainer.unobserved_updates,
        "watchdog": [vars(trainer.watchdog)[key] for key in ("largest_reward", "attainable", "baseline", "latest")],
        "sync": {rule.saved_as: rule.state_dict(trainer.sync_state)},
    }


class _RemovedObject:
    """Receives the attributes of an object whose class no longer exists."""


# Pickles and the zoo's config.yml of version 0.5.0 name these.
_MOVED_NAMES = {
    "dqn.actions:Actions": f"{__name__}:_RemovedObject",
    "dqn.watchdog:Watchdog": f"{__name__}:_RemovedObject",
    "replay.members:_first_outside_of": f"{__name__}:_RemovedObject",
    "dqn.collecting.exploration:ExplorationPlan": "sb3_accelq.dqn.collection.exploration:ExplorationPlan",
    "dqn.collecting.masks:InfoActionMask": "sb3_accelq:InfoActionMask",
    "dqn.collecting.masks:attach_masks": "sb3_accelq:attach_masks",
    "dqn.networks.scaling:InputScale": "sb3_accelq.dqn.networks.normalization:ObservationNormalizer",
    "dqn.networks.scaling:Scaling": "sb3_accelq.dqn.networks.normalization:PopArtNormalizer",
    "dqn.saving.checkpoint:CheckpointCallback": "sb3_accelq:CheckpointCallback",
    "dqn.saving.portability:LostSchedule": "sb3_accelq.dqn.serialization.attributes:UnloadableSchedule",
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (path := _MOVED_NAMES.get(f"{self.__name__.removeprefix('sb3_accelq.')}:{name}")) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(path)


for _module_name in {f"sb3_accelq.{path.partition(':')[0]}" for path in _MOVED_NAMES}:
    sys.modules[_module_name] = _FormerModule(_module_name)
vars(momentum)["AcceleratedState"] = momentum.MomentumUpdateState
