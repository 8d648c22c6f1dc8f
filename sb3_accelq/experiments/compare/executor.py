"""Execution of runs, one process each, on the local cores or on a Dask cluster."""

import os
import pickle
import sys
import tempfile
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from multiprocessing import current_process, get_context, set_forkserver_preload
from pathlib import Path

from tqdm import tqdm

from sb3_accelq.envs import suite
from sb3_accelq.experiments.compare.runs import RunResult, RunSpec

# One thread per run, and a fork-safe `torch.cuda.is_available()`.
_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTORCH_NVML_BASED_CUDA_CHECK"), "1")
_SUITE_MODULES = ["minigrid", "minatar.gym", "popgym"]  # optional: the fork server skips those that are missing


def _run_child(run: RunSpec, output_dir: Path, log_path: Path, result_path: Path) -> None:
    with log_path.open("wb") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    sys.stdout = sys.stderr  # line-buffered, so that a traceback is the end of the log
    sys.path.insert(0, os.getcwd())  # as in `python -m rl_zoo3.train`, a config can import from the working directory
    from sb3_accelq.experiments.compare.worker import execute_run

    result_path.write_bytes(pickle.dumps(execute_run(run, output_dir)))


def run_in_subprocess(run: RunSpec, output_dir: Path) -> RunResult:
    """Execute a run in a new process, so that a crash affects no other run.

    On Linux the process is forked from multiprocessing's fork server. The first call starts that server, and sets the
    thread-count environment variables of the calling process for it to inherit.

    :param run: the run to execute
    :param output_dir: the comparison's output directory
    :return: the result, with `error` set if the process raised an exception or was killed
    """
    os.environ.update(_ENVIRONMENT)
    current_process().daemon = False  # Dask workers are daemonic, which forbids child processes
    set_forkserver_preload([f"{__package__}.preload", *(_SUITE_MODULES if run.env in suite.VARIANTS else [])])
    context = get_context("forkserver") if sys.platform == "linux" else get_context("spawn")
    log_path = run.get_directory(output_dir) / "output.txt"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result.pkl")
        process = context.Process(target=_run_child, args=(run, output_dir, log_path, result_path))
        process.start()
        process.join()
        if result_path.exists():
            return pickle.loads(result_path.read_bytes())
    if process.exitcode and process.exitcode < 0:
        return RunResult(error=f"killed by signal {-process.exitcode} (see {log_path})")
    last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
    return RunResult(error=f"{last_line} (see {log_path})")


def execute_runs(runs: list[RunSpec], output_dir: Path, jobs: int, scheduler: str | None = None) -> list[RunResult]:
    """Load the results that are already saved, execute the remaining runs, and save each new result on arrival.

    :param runs: the runs, in order of submission
    :param output_dir: the comparison's output directory
    :param jobs: number of concurrent local runs
    :param scheduler: address of a Dask scheduler, or None to run locally
    :return: one result per run, in the order of `runs`
    """
    results = {index: result for index, run in enumerate(runs) if (result := run.load_result(output_dir))}
    if outdated := [runs[index] for index, result in results.items() if result.is_outdated]:
        notice = f"{outdated[0].get_directory(output_dir)} was run with an earlier version's default hyperparameters."
        if len(results) < len(runs):
            raise ValueError(f"{notice} New runs would not be comparable with it: use a different --out.")
        tqdm.write(f"{notice} To measure the current defaults, use a different --out.", sys.stderr)
    with ExitStack() as stack:
        pool: Executor
        if scheduler:
            from distributed import Client

            pool = stack.enter_context(Client(scheduler)).get_executor(pure=False)
        else:
            pool = ThreadPoolExecutor(jobs)  # in a ProcessPoolExecutor, one killed process would fail every run
            stack.callback(pool.shutdown, cancel_futures=True)
        pending = {pool.submit(run_in_subprocess, run, output_dir): i for i, run in enumerate(runs) if i not in results}
        for future in tqdm(as_completed(pending), "compare", total=len(runs), initial=len(results), unit="run"):
            run, exception = runs[pending[future]], future.exception()
            results[pending[future]] = result = RunResult(error=repr(exception)) if exception else future.result()
            if result.error:
                tqdm.write(f"{run.algorithm.label} failed on {run.env}, seed {run.seed}: {result.error}", sys.stderr)
            else:
                run.save_result(output_dir, result)
    return [results[index] for index in range(len(runs))]
