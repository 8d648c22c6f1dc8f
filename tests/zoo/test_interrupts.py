"""After Ctrl-C or an exception, the run's directory holds a model that loads."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from zoo_helpers import CARTPOLE, FIRST_RUN, FailAtStep20, load_config, load_model, load_observation_count

from sb3_accelq import DivergenceError, NesPAQL
from sb3_accelq.zoo.interrupts import InterruptibleSubprocVecEnv

TRAIN = f"train --algo nespaql {CARTPOLE} -n 40 --eval-episodes 1 -params normalize:True learning_starts:8"


def send_sigint(*_):
    signal.raise_signal(signal.SIGINT)


def raise_error(*_):
    raise RuntimeError("simulator crashed")


def call_before(monkeypatch, owner, name, function):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: function() or original(*args, **kwargs))


def assert_run_is_saved(step_count):
    assert load_model().num_timesteps == step_count and load_config()["normalize"] is True
    assert load_observation_count(f"{FIRST_RUN}/CartPole-v1/vecnormalize.pkl") == pytest.approx(
        step_count + 1, abs=0.01
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A background job starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("fail", [send_sigint, raise_error])
def test_failure_in_evaluation_saves_run(run_zoo, monkeypatch, fail):
    monkeypatch.setattr(EvalCallback, "_log_success_callback", fail)
    with pytest.raises(RuntimeError, match="crashed") if fail is raise_error else nullcontext():
        run_zoo(f"{TRAIN} --eval-freq 20 --save-replay-buffer")
    assert_run_is_saved(20)
    assert Path(FIRST_RUN, "replay_buffer.pkl").is_file()


@pytest.mark.parametrize(("fail", "error"), [(send_sigint, KeyboardInterrupt), (raise_error, RuntimeError)])
def test_failure_in_close_saves_run(run_zoo, monkeypatch, fail, error):
    monkeypatch.setattr(DummyVecEnv, "close", fail)
    with pytest.raises(error):
        run_zoo(TRAIN)
    assert_run_is_saved(40)


@pytest.mark.parametrize(("first_signal", "step_count"), [(send_sigint, 20), (lambda _: None, 40)])
def test_sigint_during_save_is_ignored(run_zoo, monkeypatch, first_signal, step_count):
    monkeypatch.setattr(FailAtStep20, "fail", first_signal)
    call_before(monkeypatch, NesPAQL, "save", send_sigint)
    run_zoo(f"{TRAIN} callback:zoo_helpers.FailAtStep20")
    assert_run_is_saved(step_count)


@pytest.mark.parametrize("part", ["weights", "statistics"])
def test_diverged_model_replaces_no_file(run_zoo, monkeypatch, part):
    def diverge_and_interrupt(model):
        Path(FIRST_RUN, "CartPole-v1.zip").write_text("previous")
        if part == "weights":
            th.nn.init.constant_(next(model.q_net.parameters()), np.nan)
        else:
            model.get_vec_normalize_env().obs_rms.mean[:] = np.nan
        send_sigint()

    monkeypatch.setattr(FailAtStep20, "fail", diverge_and_interrupt)
    with pytest.raises(DivergenceError, match=part):
        run_zoo(f"{TRAIN} callback:zoo_helpers.FailAtStep20 --eval-freq 15")
    assert Path(FIRST_RUN, "CartPole-v1.zip").read_text() == "previous"
    assert load_observation_count(f"{FIRST_RUN}/CartPole-v1/vecnormalize.pkl") == pytest.approx(16, abs=0.01)


@pytest.mark.parametrize("file_exists", [True, False])
def test_divergence_error_saves_only_new_file(run_zoo, monkeypatch, file_exists):
    def raise_divergence(_):
        if file_exists:
            NesPAQL("MlpPolicy", "CartPole-v1").save(f"{FIRST_RUN}/CartPole-v1.zip")
        raise DivergenceError("non-finite reward")

    monkeypatch.setattr(FailAtStep20, "fail", raise_divergence)
    with pytest.raises(DivergenceError, match="non-finite reward"):
        run_zoo(f"{TRAIN} callback:zoo_helpers.FailAtStep20")
    assert load_model().num_timesteps == (0 if file_exists else 20)


@pytest.mark.parametrize("workers_exit", [True, False])
def test_sigint_with_worker_processes_saves_run(run_zoo, monkeypatch, workers_exit):
    processes = []

    def interrupt(model):
        env = model.env.unwrapped
        processes.extend(env.processes)
        for process in processes * workers_exit:
            os.kill(process.pid, signal.SIGINT)
            process.join()
        env.waiting = not workers_exit  # as when step_wait is interrupted after its last recv
        send_sigint()

    monkeypatch.setattr(FailAtStep20, "fail", interrupt)
    fork = lambda env, env_fns: SubprocVecEnv.__init__(env, env_fns, "fork")  # noqa: E731
    monkeypatch.setattr(InterruptibleSubprocVecEnv, "__init__", fork)
    run_zoo(f"{TRAIN} callback:zoo_helpers.FailAtStep20 --vec-env subproc --eval-freq -1")
    assert_run_is_saved(20)
    processes[0].join(10)
    assert not processes[0].is_alive()


@pytest.mark.slow
def test_random_sigints_leave_loadable_model(run_zoo, monkeypatch):
    """SIGINT_COUNT overrides the number of runs. Every second run gets two signals; every fourth has workers."""
    command = "train --algo nespaql --env CartPole-v1 --eval-freq 200 --eval-episodes 1 --save-freq 300 -n 1500"
    params = "-params normalize:True learning_starts:50 n_envs:2 callback:zoo_helpers.StartMarkerCallback"
    run_zoo(f"{command} -f warm_up {params}")
    start = time.monotonic()
    run_zoo(f"{command} -f warm_up {params}")
    duration, rng = time.monotonic() - start, np.random.default_rng(0)
    fork = lambda env, env_fns: SubprocVecEnv.__init__(env, env_fns, "fork")  # noqa: E731
    monkeypatch.setattr(InterruptibleSubprocVecEnv, "__init__", fork)

    def train_in_own_process_group(arguments):
        os.setpgrp()
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        with suppress(KeyboardInterrupt):  # after the save, it ends the command as usual
            run_zoo(arguments)

    step_counts = []
    for index in range(int(os.environ.get("SIGINT_COUNT", 200))):
        arguments = f"{command} -f logs{index} --vec-env {'dummy' if index % 4 else 'subproc'} {params}"
        child = multiprocessing.get_context("fork").Process(target=train_in_own_process_group, args=(arguments,))
        child.start()
        try:
            while not (started := Path(f"started_{child.pid}")).exists():
                assert child.is_alive() or started.exists()
                time.sleep(0.001)
            for delay in [rng.uniform(0, duration), rng.uniform(0, 0.03)][: 1 + (index % 8 in (1, 3, 4, 7))]:
                time.sleep(delay)
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGINT)  # as a terminal does; the child is not yet reaped
            child.join(60)
            assert not child.is_alive(), f"run {index} did not exit"
        finally:
            child.kill()
        started.unlink()
        directory = Path(f"logs{index}/nespaql/CartPole-v1_1")
        step_counts.append(NesPAQL.load(directory / "CartPole-v1.zip").num_timesteps)
        assert load_observation_count(directory / "CartPole-v1/vecnormalize.pkl") == pytest.approx(
            step_counts[-1] + 2, abs=4.1
        )
        assert (directory / "CartPole-v1/config.yml").is_file()
    assert np.mean(np.less(step_counts, 1500)) > 0.3, "most signals must arrive during training"
