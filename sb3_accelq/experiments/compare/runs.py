"""Run specifications, run results, and the versioned `result.json` file that stores both."""

import hashlib
import inspect
import json
import re
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

import sb3_accelq
from sb3_accelq.files import write_text
from sb3_accelq.zoo import ALGORITHM_NAMES
from sb3_accelq.zoo.configs import get_default_hyperparams

FORMAT_VERSION = 2  # format 1 has no eval_steps, cpu_seconds or momentum_accepted
_ALGORITHM_KEY, _DEFAULTS_KEY = "contender", "recipe"  # fixed by the file format
_SPEC_PATTERN = re.compile(r"\s*(?:(?P<label>[^=:]*)=)?(?P<arguments>.*)", re.DOTALL)
_LABEL_PATTERN = re.compile(r"\w[\w .,+()-]*")


@dataclass(frozen=True)
class AlgorithmSpec:
    """One entry of `--algos`.

    :param label: name in the report, and of the log directory
    :param algo: the zoo's `--algo`
    :param params: `key:value` overrides for the zoo's `-params`
    :param conf: the zoo's `-conf`
    :param conf_digest: SHA-256 of the `conf` file, which detects edits to it when a comparison is resumed
    """

    label: str
    algo: str
    params: list[str]
    conf: str | None = None
    conf_digest: str | None = None

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse an entry of `--algos`.

        :param text: `[LABEL=]ALGO [key:value ...] [conf:FILE]`
        :return: the specification
        """
        match = _SPEC_PATTERN.fullmatch(text)
        assert match is not None
        algo, *params = _split_tokens(match["arguments"]) or [""]
        algo = algo.lower()
        label = (match["label"] or algo).strip()
        if not _LABEL_PATTERN.fullmatch(label):
            raise ValueError(f"Invalid label in --algos {text!r}: expected letters, digits, spaces and _ . , + - ( )")
        if invalid := [param for param in params if ":" not in param]:
            raise ValueError(f"Invalid override {invalid[0]!r} in --algos {text!r}: expected key:value")
        confs = [shlex.split(param)[0].removeprefix("conf:") for param in params if param.startswith("conf:")]
        params = [param for param in params if not param.startswith("conf:")]
        if confs and Path(confs[-1]).is_file():
            path = Path(confs[-1]).resolve()
            return cls(label, algo, params, str(path), hashlib.sha256(path.read_bytes()).hexdigest())
        return cls(label, algo, params, confs[-1] if confs else None)


def _split_tokens(text: str) -> list[str]:
    """Split at whitespace outside brackets and quotes, so that `dict(a=1, b=2)` is one token."""
    tokens, depth, quote = [""], 0, ""
    for character in text:
        if quote or character in "'\"":
            quote = "" if character == quote else quote or character
        else:
            depth += (character in "([{") - (character in ")]}")
        if character.isspace() and not (depth or quote):
            tokens.append("")
        else:
            tokens[-1] += character
    if depth or quote:
        raise ValueError(f"Unbalanced bracket or quote in --algos {text!r}")
    return [token for token in tokens if token]


class Evaluation(NamedTuple):
    """One point of a learning curve. The field names are columns of `evaluations.csv`.

    :param steps: number of env steps so far
    :param seconds: wall-clock training time, excluding startup and evaluations
    :param mean_return: mean return of the evaluation episodes
    :param peak_abs_q: maximum so far of the logged mean |Q|, or of the current observation's if none is logged
    :param cpu_seconds: CPU time of the same intervals as `seconds`
    :param momentum_accepted: latest logged value of `train/momentum_accepted`
    """

    steps: int
    seconds: float
    mean_return: float
    peak_abs_q: float | None
    cpu_seconds: float | None = None
    momentum_accepted: float | None = None


def interpolate_returns(curves: list[list[Evaluation]], axis: str, grid: np.ndarray) -> np.ndarray:
    """Interpolate learning curves linearly onto a common grid.

    :param curves: one non-empty curve per run
    :param axis: the field of `Evaluation` to use as x-axis
    :param grid: (n_points,) x values
    :return: (n_points, n_runs) mean returns
    """
    columns = [np.interp(grid, [getattr(p, axis) for p in curve], [p.mean_return for p in curve]) for curve in curves]
    return np.stack(columns, 1)


@dataclass
class RunResult:
    """The result of one run.

    :param curve: the evaluations, in order
    :param divergence: message of the `DivergenceError`, if the run diverged
    :param error: error message, if the run failed. A failed result is not saved, so that resuming retries the run
    :param is_outdated: whether the saved default hyperparameters are missing or differ from the current ones
    """

    curve: list[Evaluation] = field(default_factory=list)
    divergence: str | None = None
    error: str | None = None
    is_outdated: bool = False


ResultGroups = dict[str, dict[str, list[RunResult]]]  # keyed by env id, then by label


@dataclass(frozen=True)
class RunSpec:
    """One training run. The field names after `algorithm` are keys of `result.json`.

    :param algorithm: the algorithm and its overrides
    :param env: env id
    :param seed: the zoo's `--seed`
    :param n_timesteps: number of training steps, or None for the config's
    :param eval_freq: number of steps between evaluations
    :param eval_episodes: number of episodes per evaluation
    :param stop_at: mean return at which to stop early
    :param zoo_args: additional arguments for `rl_zoo3.train`
    :param eval_steps: ascending steps at which to evaluate, which override `eval_freq`. The run stops at the last
    """

    algorithm: AlgorithmSpec
    env: str
    seed: int
    n_timesteps: int | None = None
    eval_freq: int = 2500
    eval_episodes: int = 10
    stop_at: float | None = None
    zoo_args: list[str] = field(default_factory=list)
    eval_steps: list[int] | None = None

    def get_directory(self, output_dir: Path) -> Path:
        """Get the directory that the zoo writes this run to.

        :param output_dir: the comparison's output directory
        :return: `<output_dir>/<label>/<algo>/<env>_<seed + 1>`. The zoo reserves run id 0 for the latest run
        """
        return output_dir / self.algorithm.label / self.algorithm.algo / f"{self.env.replace('/', '-')}_{self.seed + 1}"

    def save_result(self, output_dir: Path, result: RunResult) -> None:
        """Write `result.json` atomically.

        :param output_dir: the comparison's output directory
        :param result: a result without an error
        """
        spec = {_ALGORITHM_KEY if key == "algorithm" else key: value for key, value in asdict(self).items()}
        record = {"version": FORMAT_VERSION, "run": spec, "curve": result.curve, "diverged": result.divergence}
        record[_DEFAULTS_KEY] = self._get_default_hyperparams()
        write_text(self.get_directory(output_dir) / "result.json", json.dumps(record))

    def load_result(self, output_dir: Path) -> RunResult | None:
        """Read `result.json`, and raise `ValueError` if it was saved for a different specification.

        :param output_dir: the comparison's output directory
        :return: the saved result, or None if there is none
        """
        if not (path := self.get_directory(output_dir) / "result.json").exists():
            return None
        saved_run, result, saved_defaults = _read_result_file(path)
        saved, expected = asdict(saved_run), asdict(self)
        for settings in (saved, expected):
            settings.update(settings.pop("algorithm"))
            if settings["conf_digest"]:  # the digest identifies the file, wherever it is
                settings["conf"] = None
        for key, value in expected.items():
            if saved[key] != value:
                raise ValueError(f"{path} has {key}={saved[key]!r}, expected {value!r}. Change the label or --out.")
        result.is_outdated = saved_defaults != self._get_default_hyperparams()
        return result

    def _get_default_hyperparams(self) -> dict[str, Any] | None:
        """Get the packaged config entry and the constructor's defaults, or None if the run uses another config."""
        entry = None if self.algorithm.conf else get_default_hyperparams(self.algorithm.algo, self.env)
        if entry is None:
            return None
        parameters = inspect.signature(getattr(sb3_accelq, ALGORITHM_NAMES[self.algorithm.algo])).parameters
        return entry | {"defaults": {name: repr(parameter.default) for name, parameter in parameters.items()}}


def load_saved_runs(output_dir: Path, label: str) -> list[tuple[RunSpec, RunResult]]:
    """Load every finished run that has a label, regardless of its settings.

    :param output_dir: the comparison's output directory
    :param label: an algorithm's label
    :return: specifications and results, sorted by seed and env id
    """
    saved = [_read_result_file(path)[:2] for path in (output_dir / label).glob("*/*/result.json")]
    return sorted(saved, key=lambda pair: (pair[0].seed, pair[0].env))


def _read_result_file(path: Path) -> tuple[RunSpec, RunResult, dict[str, Any] | None]:
    try:
        record = json.loads(path.read_bytes())
        if record["version"] > FORMAT_VERSION:
            raise ValueError(f"format {record['version']} is newer than format {FORMAT_VERSION}. Upgrade sb3_accelq")
        run = RunSpec(AlgorithmSpec(**record["run"].pop(_ALGORITHM_KEY)), **record["run"])
        result = RunResult([Evaluation(*row) for row in record["curve"]], record["diverged"])
        return run, result, record.get(_DEFAULTS_KEY)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"Cannot read the result file {path}: {error}") from error
