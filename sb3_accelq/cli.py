"""Argument parsing for the `sb3-accelq` command. Each subcommand imports its implementation on use."""

import argparse
import codecs
import io
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from sb3_accelq import checks
from sb3_accelq.cores import count_usable_cores
from sb3_accelq.envs import suite
from sb3_accelq.errors import DivergenceError
from sb3_accelq.experiments import reproduce
from sb3_accelq.files import write_text

_STANDALONE_EXPERIMENTS = ("ablation", "atari", "evaluation", "levels", "logs", "safeguard")  # with a report each
_BENCH_SUITES = ("main", "options", "priorities", "scaling", "wide", "gpu", "solvers")


def _parse_int(minimum: int, text: str) -> int:
    try:
        return checks.parse_int("value", text, minimum)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


_parse_positive_int = partial(_parse_int, 1)


def _parse_encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(error) from None


def _run_fit(args: argparse.Namespace) -> None:
    from sb3_accelq.fit_command import fit_log

    if isinstance(sys.stdout, io.TextIOWrapper):  # the console's encoding may lack a column's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        fit_log(args)
    except OSError as error:
        raise ValueError(error) from None
    except DivergenceError as error:
        sys.exit(f"sb3-accelq: {error}")


def _run_compare(args: argparse.Namespace) -> None:
    options = {key: value for key, value in vars(args).items() if key != "handler" and value is not None}
    if not args.tasks and (suite_options := options.keys() & {"units", "baseline"}):
        raise ValueError(f"--{min(suite_options)} requires --suite")
    first_seed, n_seeds = options.pop("first_seed"), options.pop("seeds", 5 if args.tasks else 10)
    from sb3_accelq.experiments.compare import study

    compare: Callable[..., tuple[Path, int]] = study.compare_on_suite if args.tasks else study.compare_algorithms
    _print_report(*compare(seeds=range(first_seed, first_seed + n_seeds), output_dir=options.pop("out"), **options))


def _run_export(args: argparse.Namespace) -> None:
    from sb3_accelq.zoo.export import export_run

    print(export_run(args.run_dir, args.out, args.best))


def _run_reproduce(args: argparse.Namespace) -> None:
    if len(args.names) > 1 and (standalone := set(_STANDALONE_EXPERIMENTS).intersection(args.names)):
        raise ValueError(f"Experiment {min(standalone)!r} cannot be combined with others, got {args.names}")
    if args.names == ["atari"]:
        from sb3_accelq.experiments.reproduce.atari import run_experiment

        runs = args.games, args.seeds, args.n_timesteps, args.control
        _print_report(*run_experiment(*runs, args.jobs, args.out / "atari", args.quick, args.zoo_args))
    elif args.names == ["ablation"]:
        from sb3_accelq.experiments.reproduce import ablation

        _print_report(*ablation.run_experiment(args.jobs, args.out / "ablation", args.quick))
    elif args.names == ["logs"]:
        from sb3_accelq.experiments.reproduce import offline

        _print_report(offline.run_experiment(args.out / "logs", args.quick, args.jobs, args.d3rlpy))
    elif args.names == ["evaluation"]:
        from sb3_accelq.experiments.reproduce import evaluation

        _print_report(evaluation.run_experiment(args.out / "evaluation", args.quick))
    elif args.names == ["levels"]:
        from sb3_accelq.experiments.reproduce import setpoints

        _print_report(setpoints.run_experiment(args.out / "levels", args.quick))
    elif args.names == ["safeguard"]:
        from sb3_accelq.experiments.reproduce import safeguard

        _print_report(safeguard.run_experiment(args.out / "safeguard", args.quick))
    else:
        _print_report(reproduce.run_experiments(args.names, args.out, args.quick))


def _print_report(path: Path, n_failed: int = 0) -> None:
    print(f"{path.read_text(encoding='utf-8')}\nWritten to {path}")
    if n_failed:
        sys.exit(f"sb3-accelq: {n_failed} of the runs failed")


def _run_bench(args: argparse.Namespace) -> None:
    from sb3_accelq.experiments.bench import cpu

    os.environ.update(cpu.SIMD_ENVIRONMENTS.get(args.vectors, {}))  # must precede the import of Numba, torch and JAX
    if args.suite == "solvers":
        from sb3_accelq.experiments.bench import solvers

        table = solvers.run_benchmark(args.quick)
    else:
        from sb3_accelq.experiments.bench import throughput

        repeats, scale = (1, 0.1) if args.quick else (args.repeats, 1.0)
        device = args.device or ("cuda" if args.suite == "gpu" else "cpu")
        table = throughput.run_benchmark(args.suite, args.only, repeats, device, scale)
    print(table := cpu.describe_cpu(args.vectors) + table)
    if args.out:
        write_text(args.out, table)


def _add_fit_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=Path, metavar="LOG.csv", help="a table with a header and one row per time step")
    group = parser.add_argument_group("columns")
    add: Callable[..., object] = partial(group.add_argument, metavar="COLUMN")
    add("--observations", nargs="+", required=True, help="what the policy reads")
    add("--actions", nargs="+", required=True, help="what the policy sets")
    add("--reward", required=True, help="a column, or an expression such as --reward='-abs(level - setpoint)'")
    add_order = group.add_mutually_exclusive_group(required=True).add_argument
    add_order("--time", metavar="COLUMN", help="timestamps or numbers, which order the rows and reveal gaps")
    add_order("--in-order", action="store_true", help="the rows are consecutive steps, and have no time column")
    add("--episode", nargs="+", default=[], help="identifies the machine or the run")
    add("--terminated", help="true in the last row of an episode that has no future rewards")
    add("--categorical", nargs="+", default=[], help="observations or actions whose numbers are labels")
    add("--action-low", nargs="+", type=float, metavar="X", help="each continuous action's minimum (default: logged)")
    add("--action-high", nargs="+", type=float, metavar="X", help="each continuous action's maximum (default: logged)")

    add = parser.add_argument_group("file format").add_argument
    add("--encoding", type=_parse_encoding, default="utf-8-sig", help="such as utf-16 or cp1252 (default: UTF-8)")
    add("--decimal", choices=".,", default=".", metavar="CHARACTER", help="decimal separator: '.' (default) or ','")
    add("--missing", nargs="+", default=[], metavar="TEXT", help="further cells that mean 'missing', such as Bad -9999")
    add("--time-format", metavar="FORMAT", help="such as '%%d/%%m/%%Y %%H:%%M' (default: inferred, if unambiguous)")
    add("--max-gap", metavar="DURATION", help="for irregular times: the longest interval that is one step, as in 5min")
    add("--dry-run", action="store_true", help="only show how the log is read")

    add = parser.add_argument_group("training").add_argument
    add("-n", "--n-updates", type=_parse_positive_int, help="gradient steps (default: from the number of rows)")
    add("--gamma", type=float, help="discount factor (default: NesPAQL's)")
    add("--caution", type=float, default=1.0, help="weight of the conservative term (default: 1)")
    add("--seed", type=partial(_parse_int, 0), default=0, help="random seed (default: 0)")
    add("--no-progress", action="store_true", help="hide the progress bar")
    add("--out", type=Path, help="output directory, whose results are replaced (default: results/fit/LOG)")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sb3-accelq")
    subparsers = parser.add_subparsers(required=True, metavar="command")
    n_cores = min(psutil.cpu_count(logical=False) or 1, count_usable_cores())

    subparser = subparsers.add_parser("fit", help="train on a CSV log, evaluate the policy and export it to ONNX")
    subparser.set_defaults(handler=_run_fit)
    _add_fit_options(subparser)

    subparser = subparsers.add_parser("reproduce", help="regenerate the papers' figures and tables")
    subparser.set_defaults(handler=_run_reproduce)
    add = subparser.add_argument
    combinable, standalone = ", ".join(reproduce.NAMES), ", ".join(_STANDALONE_EXPERIMENTS)
    add("names", nargs="*", help=f"any of {combinable} (default: all four), or one of {standalone}")
    add("--quick", action="store_true", help="smoke test with short runs, whose results are not valid")
    add("--out", type=Path, default=Path("results/reproduce"), help="output directory (default: %(default)s)")
    add("--games", nargs="+", default=["pong"], metavar="GAME", help="atari: names, or atari-5 (default: pong)")
    add("-n", "--n-timesteps", type=_parse_positive_int, default=500_000, help="atari: steps (default: 500,000)")
    add("--control", action="store_true", help="atari: repeat each run without momentum")
    add("--seeds", type=_parse_positive_int, default=1, help="atari: number of seeds (default: 1)")
    add("--zoo-args", type=shlex.split, default=[], help="atari: extra zoo arguments, as in --zoo-args='--device cpu'")
    add("--jobs", type=_parse_positive_int, default=n_cores, help="ablation, atari, logs: number of concurrent runs")
    add("--d3rlpy", type=Path, metavar="PYTHON", help="logs: an interpreter that has d3rlpy, to add that baseline")

    subparser = subparsers.add_parser("compare", help="compare zoo algorithms over envs and seeds")
    subparser.set_defaults(handler=_run_compare)
    add = subparser.add_argument
    add("--algos", nargs="+", required=True, metavar="ALGO", help="each '[LABEL=]ALGO [key:value ...] [conf:FILE]'")
    add_env = subparser.add_mutually_exclusive_group(required=True).add_argument
    add_env("--envs", nargs="+", metavar="ENV", help="each ID, or ID=THRESHOLD to override the reward threshold")
    add_env("--suite", nargs="+", dest="tasks", metavar="NAME", help=", ".join([*suite.SPLITS, *suite.TASKS]))
    add("--units", nargs="+", choices=list(suite.UNITS), help="with --suite: units of the tasks (default: plain)")
    add("--baseline", metavar="LABEL", help="with --suite: a label in --algos (default: the last) or saved in --out")
    add("--seeds", type=_parse_positive_int, help="number of seeds (default: 10, or 5 with --suite)")
    add("--first-seed", type=partial(_parse_int, 0), default=0, help="lowest seed (default: 0)")
    add("-n", "--n-timesteps", type=_parse_positive_int, help="default: the zoo config's, or 50,000 with --suite")
    add_eval = subparser.add_mutually_exclusive_group().add_argument
    add_eval("--eval-freq", type=_parse_positive_int, help="steps between evaluations (default with --envs: 2500)")
    add_eval("--eval-steps", type=_parse_positive_int, nargs="+", help="steps to evaluate at. Runs stop at the last")
    add("--eval-episodes", type=_parse_positive_int, help="episodes per evaluation (default: 10, or the suite task's)")
    add("--stop-when-solved", action="store_true", help="stop each run when it reaches the reward threshold")
    add("--gym-packages", nargs="+", metavar="MODULE", help="modules to import, which register envs or algorithms")
    add("--zoo-args", type=shlex.split, default=[], help="extra zoo arguments, as in --zoo-args='--device cpu'")
    add("--jobs", type=_parse_positive_int, default=n_cores, help="concurrent runs (default: one per available core)")
    add("--scheduler", metavar="ADDRESS", help="address of a Dask scheduler to submit the runs to")
    add("--out", type=Path, default=Path("results/compare"), help="output directory. Finished runs in it are reused")

    subparser = subparsers.add_parser("export", help="export a zoo run's policy to one ONNX file")
    subparser.set_defaults(handler=_run_export)
    add = subparser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR", help="run directory, such as logs/nespaql/CartPole-v1_1")
    add("--out", type=Path, metavar="FILE", help="output file (default: in the model's directory)")
    add("--best", action="store_true", help="export the best model instead of the final one")

    subparser = subparsers.add_parser("bench", help="benchmark this package against SB3 and, if installed, SBX")
    subparser.set_defaults(handler=_run_bench)
    add = subparser.add_argument
    add("suite", nargs="?", default="main", choices=_BENCH_SUITES, help="benchmark suite (default: main)")
    add("--only", default="", metavar="TEXT", help="run only the workloads whose name contains TEXT")
    add("--repeats", type=_parse_positive_int, default=3, help="number of paired runs (default: 3)")
    add("--device", help="torch device (default: cuda for the gpu suite, otherwise cpu)")
    add("--vectors", choices=["avx2", "sse"], help="on x86, restrict every library to this SIMD instruction set")
    add("--quick", action="store_true", help="smoke test with one short run, whose timings are not valid")
    add("--out", type=Path, help="also write the table to this file")
    return parser


def main(argv: list[str] | None = None) -> None:
    """Run the `sb3-accelq` command. Invalid arguments exit with status 2, and failed runs with status 1.

    :param argv: command-line arguments, or None to use `sys.argv`
    """
    parser = _create_parser()
    args = parser.parse_args(argv)
    try:
        args.handler(args)
    except ValueError as error:
        parser.exit(2, f"sb3-accelq: {error}\n")
