"""Compatibility with linear learners that earlier versions saved or pickled."""

import sys
from types import ModuleType
from typing import Any

from sb3_accelq.linear import divergence, features, kernels

_RENAMED_ATTRIBUTES = {
    "_chooses_whitening": "_is_adaptive",
    "_episode_is_lost": "_needs_reset",
    "_growth": "_monitor",
    "_learner": "_state",
    "_plausible_weights": "_rollback_weights",
    "_to_code": "_encode_observation",
    "_to_codes": "_encode_batch",
    "_trusted": "_uses_rollback",
}

# `pickle.loads` looks up these paths of version 0.5.0 before any method of the learner runs.
_growth = sys.modules["sb3_accelq.linear.growth"] = ModuleType("sb3_accelq.linear.growth")
vars(_growth).update(GrowthGauge=divergence.DivergenceMonitor)
vars(kernels).update(Learner=kernels.LearnerState)
vars(features).update(to_code=features.encode_observation, to_codes=features.encode_batch)


def migrate_attributes(attributes: dict[str, object]) -> dict[str, object]:
    """Rename the attributes of a learner that version 0.5.0 pickled.

    :param attributes: the pickled `__dict__`
    :return: the same values under their current names
    """
    return {_RENAMED_ATTRIBUTES.get(name, name): value for name, value in attributes.items()}


def migrate_format_1(contents: dict[str, Any]) -> dict[str, Any]:
    """Convert a file of format 1, whose Gaussians defaulted to one cell and whose `CoupledQ` had no rollback phase.

    :param contents: the file's contents, which are modified in place
    :return: the contents in format 2
    """
    state, description = contents["state"], contents["features"]
    state |= {"largest_squared_norm": state["squared_scale"], "growth": {}, "trusted": False}
    if description and description["kind"] == "GaussianGrid" and description["arguments"]["width"] is None:
        description["arguments"]["width"] = 1 / float(description["arguments"]["size"])
    return contents
