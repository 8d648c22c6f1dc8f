"""The model format: SB3's zip file, with further versioned members."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_accelq.dqn.serialization import files

FORMAT_VERSION = 4
# Stock SB3 ignores members whose names don't end in .pth.
VERSION, STATE, REPLAY, NORMALIZATION = "accelq/version", "accelq/state", "accelq/replay", "accelq/normalization"
VARIABLES = "pytorch_variables"  # SB3's member for tensors outside any state dict
_STATISTICS = ("obs_rms", "ret_rms", "returns", "old_obs", "old_reward")  # the state of VecNormalize


class Contents(NamedTuple):
    """What was read from a model's file.

    :param version: the format version, or 0 if stock SB3 wrote the file
    :param attributes: SB3's JSON, with its pickles unopened
    :param python_version: of the interpreter that wrote the file
    :param system_info: SB3's description of that system
    :param members: the requested members that the file has
    :param state_dicts: torch's data by name, if requested
    """

    version: int
    attributes: dict[str, Any]
    python_version: tuple[int, ...] | None
    system_info: str
    members: dict[str, Any]
    state_dicts: dict[str, Any]


def append_members(file: IO[bytes], members: dict[str, Any]) -> None:
    """Add the format version and pickled members to a file that SB3 has written.

    :param file: the zip file, open for reading and writing
    :param members: values by member name
    """
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(VERSION, str(FORMAT_VERSION))
        for name, value in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                pickle.dump(value, member, protocol=5)


def read_contents(file: IO[bytes], names: Iterable[str], device: th.device | None = None) -> Contents:
    """Read a model's file.

    :param file: the zip file
    :param names: the pickled members to read
    :param device: where to put the state dicts, or None to skip them
    :return: the contents
    """
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ValueError("it is truncated, or not a zip file") from error
    with archive:
        present, members, state_dicts = set(archive.namelist()), {}, {}
        if not present >= {"data", "policy.pth"}:
            raise ValueError("it is not a Stable-Baselines3 model")
        if (version := int(archive.read(VERSION)) if VERSION in present else 0) > FORMAT_VERSION:
            raise ValueError(
                f"it has format {version}, and this sb3_accelq reads up to {FORMAT_VERSION}. Upgrade sb3_accelq."
            )
        attributes = json.loads(archive.read("data"))
        if not version and ("exploration_rate" not in attributes or "n_quantiles" in attributes):
            raise ValueError("it holds another algorithm than DQN")
        system_info = archive.read("system_info.txt").decode() if "system_info.txt" in present else ""
        for name in present.intersection(names):
            with archive.open(name) as member:
                members[name] = pickle.load(member)
        for name in (name for name in present if device and name.endswith(".pth")):
            # A zip stream is read again at each seek. `weights_only` is slow, and no protection beside other pickles.
            state_dicts[name[:-4]] = th.load(io.BytesIO(archive.read(name)), device, weights_only=False)
    match = re.search(r"Python: (\d+)\.(\d+)", system_info)
    python_version = tuple(map(int, match.groups())) if match else None
    return Contents(version, attributes, python_version, system_info, members, state_dicts)


def get_statistics(normalizer: VecNormalize | None) -> dict[str, Any]:
    """Get the member that holds VecNormalize's state.

    :param normalizer: the env's VecNormalize
    :return: that member by its name, or nothing without a normalizer
    """
    attributes = {} if normalizer is None else vars(normalizer)
    return {NORMALIZATION: {key: attributes[key] for key in _STATISTICS if key in attributes}} if attributes else {}


def read_statistics(path: files.File) -> dict[str, Any] | None:
    """Read VecNormalize's state from a checkpoint.

    :param path: a model's file
    :return: VecNormalize's attributes, or None if the file has none
    """
    with files.open_for_reading(path, "zip", "a model") as file:
        return read_contents(file, [NORMALIZATION]).members.get(NORMALIZATION)
