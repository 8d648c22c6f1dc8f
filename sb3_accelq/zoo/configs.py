"""Config files (YAML, a Python file or a Python module), and selection of the entry for an algorithm and an env."""

import ast
import importlib
import re
import runpy
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from sb3_accelq import checks
from sb3_accelq.zoo import ALGORITHM_NAMES

# Inside the package in a wheel, beside it in a checkout.
CONFIG_DIRECTORY = next(path for parent in Path(__file__).parents[1:3] if (path := parent / "hyperparams").is_dir())
DEFAULT_CONFIG = str(CONFIG_DIRECTORY / "recipes.yml")
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Parses `1e5`, `None`, `(1, 2)` and `010` as Python users expect, and rejects duplicate keys."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ValueError(f"Duplicate key {key.value!r}{str(key.start_mark)[1:]}")
                seen.add(key.value)
        return node

    def _construct_integer(self, node: yaml.ScalarNode) -> int | str:
        if ":" in node.value:  # YAML 1.1 would parse it in base 60
            return node.value
        return int(node.value) if node.value.lstrip("+-").isdigit() else self.construct_yaml_int(node)

    def _construct_tuple(self, node: yaml.ScalarNode) -> tuple[object, ...] | str:
        try:
            return ast.literal_eval(node.value)
        except (ValueError, SyntaxError):
            return node.value


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789")
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("None$"), "N")
_Loader.add_implicit_resolver("!tuple", re.compile(r"\(.*,.*\)$"), "(")
_Loader.add_constructor(f"{_TAG}int", _Loader._construct_integer)
_Loader.add_constructor("!tuple", _Loader._construct_tuple)


def read_config(source: str) -> dict[str, Any]:
    """Read all entries of a config.

    :param source: the path of a YAML or Python file, or the name of a module
    :return: the entries, by env id or pattern
    """
    if source.endswith((".yml", ".yaml")):
        with open(source, "rb") as file:
            entries = yaml.load(file, _Loader)
    else:
        namespace = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
        entries = namespace.get("hyperparams")
    if not isinstance(entries, dict):
        raise ValueError(f"{source} must map env ids to hyperparameters (in Python, as a dict named hyperparams)")
    return entries


@cache
def get_default_hyperparams(algo: str, env_id: str) -> dict[str, Any] | None:
    """Return the entry of recipes.yml that applies without `-conf`.

    :param algo: the `--algo` name
    :param env_id: the env
    :return: the unparsed hyperparameters, or None for an algorithm of another package
    """
    return load_config_entry(DEFAULT_CONFIG, algo, env_id) if algo in ALGORITHM_NAMES else None


def load_config_entry(source: str, algo: str, env_id: str) -> dict[str, Any]:
    """Load the entry of a config that applies to an algorithm and an env, with inheritance resolved.

    :param source: `-conf`; unless such a file exists, `<algo>.yml` selects that algorithm's entries in recipes.yml
    :param algo: the `--algo` name
    :param env_id: the env
    :return: the unparsed hyperparameters
    """
    path = Path(source)
    may_be_bundled = source == path.name or path.parent.name == CONFIG_DIRECTORY.name
    if path.suffix == ".yml" and may_be_bundled and not path.exists():
        if path.stem in ALGORITHM_NAMES:
            source, algo = DEFAULT_CONFIG, path.stem
        elif (CONFIG_DIRECTORY / path.name).is_file():
            source = str(CONFIG_DIRECTORY / path.name)
    entries = read_config(source)
    try:
        return _resolve_inheritance(entries, [_find_entry_name(entries, env_id)], algo)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _find_entry_name(entries: dict[str, Any], env_id: str) -> str:
    from rl_zoo3.exp_manager import ExperimentManager

    if env_id in entries:
        return env_id
    names = [name for name in entries if isinstance(name, str)]
    for name in names:
        if name.lower().replace("/", "-") == env_id.lower().replace("/", "-"):
            raise ValueError(f"the entry {name!r} must be spelled {env_id!r}")
    if patterns := [name for name in names if fnmatchcase(env_id, name)]:
        return max(patterns, key=len)
    fallback = "atari" if ExperimentManager.is_atari(env_id) else "default"
    if fallback not in entries:
        raise ValueError(f"expected an entry named {env_id!r} or {fallback!r}")
    return fallback


def _resolve_inheritance(entries: dict[str, Any], chain: list[str], algo: str) -> dict[str, Any]:
    """Merge the ancestors of the entry `chain[-1]`, the entry, and its section for `algo`, in that order."""
    name = chain[-1]
    entry = _copy_mapping(name, entries[name])
    algo_section = _copy_mapping(f"{algo} in {name}", entry.get(algo, {}))
    inherited = {}
    if (parent := entry.pop("inherits", None)) is not None:
        if not isinstance(parent, str) or parent not in entries:
            hint = checks.get_spelling_hint(str(parent), map(str, entries))
            raise ValueError(f"{name} inherits {parent!r}, which is not an entry.{hint}")
        if parent in chain:
            raise ValueError(f"{parent} inherits from itself")
        inherited = _resolve_inheritance(entries, [*chain, parent], algo)
    return inherited | {key: value for key, value in entry.items() if key not in ALGORITHM_NAMES} | algo_section


def _copy_mapping(name: str, entry: object) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"{name} must be a mapping of `key: value` pairs, not {entry!r}")
    return dict(entry)
