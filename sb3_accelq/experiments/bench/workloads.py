"""Workload definitions, grouped into benchmark suites."""

from dataclasses import dataclass, field, replace
from typing import Any

PONG = "PongNoFrameskip-v4"


@dataclass(frozen=True)
class Workload:
    """One row of a benchmark.

    :param name: row label, which `--only` matches
    :param count: number of timed steps, calls or episodes
    :param task: "learn", "concurrent" (two trainings at once), "predict", "evaluate", "save", "save_buffer" or "zoo"
    :param env: env id
    :param n_envs: number of envs, or the batch size for "predict"
    :param wrapper: "dict", "grid", "normalize", "subproc", or "native", for which the baselines use "subproc"
    :param settings: hyperparameters for every runner
    :param uses_defaults: whether every runner keeps its own defaults instead of taking DQN's
    :param options: additional hyperparameters for this package's algorithms
    :param runners: the baseline libraries and algorithm classes to time
    """

    name: str
    count: int
    task: str = "learn"
    env: str = "CartPole-v1"
    n_envs: int = 1
    wrapper: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    uses_defaults: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    runners: tuple[str, ...] = ("SB3", "NesPAQL")


def _create_mlp_settings(width: int) -> dict[str, object]:
    return {"policy_kwargs": {"net_arch": [width, width]}}


# The zoo's DQN hyperparameters, except that Pong's learning_starts is reduced from 100,000.
_ZOO_SETTINGS: dict[str, tuple[float, float, float]] = {  # CartPole, Acrobot, Pong
    "learning_rate": (2.3e-3, 6.3e-4, 1e-4),
    "batch_size": (64, 128, 32),
    "target_update_interval": (10, 250, 1000),
    "train_freq": (256, 4, 4),
    "gradient_steps": (128, -1, 1),
    "learning_starts": (1000, 0, 100),
    "exploration_final_eps": (0.04, 0.1, 0.01),
}
_CARTPOLE, _ACROBOT, _PONG = ({key: values[index] for key, values in _ZOO_SETTINGS.items()} for index in range(3))
_ALL_RUNNERS, _ZOO_MLP = ("SB3", "SBX", "NesPAQL", "HBPAQL", "CQL"), _create_mlp_settings(256)
_DEFAULTS_RUNNERS = ("PPO", "NesPAQL", "HBPAQL", "CQL")
DEFAULTS = [
    Workload(f"{name}, no arguments", 10_240, env=f"{name}-v1", uses_defaults=True, runners=_DEFAULTS_RUNNERS)
    for name in ("CartPole", "Acrobot")
]
MAIN = [
    Workload("CartPole, DQN's defaults", 20_000, settings={"target_update_interval": 10_000}, runners=_ALL_RUNNERS),
    Workload("CartPole, zoo config", 10_240, settings=_CARTPOLE | _ZOO_MLP, runners=_ALL_RUNNERS),
    Workload("Acrobot, zoo config", 5_000, env="Acrobot-v1", settings=_ACROBOT | _ZOO_MLP, runners=_ALL_RUNNERS),
    Workload(
        "Pong, zoo config",
        1_200,
        env=PONG,
        settings=_PONG | {"buffer_size": 100_000},
        runners=("SB3", "NesPAQL", "HBPAQL", "CQL"),  # SBX is much slower than SB3 here
    ),
]

_ALL_OPTIONS = {"double_q": True, "prioritized_replay": True, "n_steps": 3, "dueling": True, "layer_norm": True}
OPTIONS = [replace(workload, options=_ALL_OPTIONS, runners=("SB3", "NesPAQL")) for workload in MAIN]

_STEPS_BY_WIDTH = {32: 4000, 512: 2000, 1024: 800}
WIDE = [
    *(Workload(f"{n} envs", 2_000 * n, n_envs=n) for n in (4, 16, 64)),
    *(Workload(f"{w} x {w} network", n, settings=_create_mlp_settings(w)) for w, n in _STEPS_BY_WIDTH.items()),
    *(Workload(f"batch {b}", n, settings={"batch_size": b}) for b, n in ((8, 4000), (256, 3000), (2048, 1200))),
    Workload("1024 x 1024, batch 2048", 60, settings={"batch_size": 2048, **_create_mlp_settings(1024)}),
    Workload("Discrete observations (Taxi)", 4_000, env="Taxi-v4"),
    Workload("Dict observations", 4_000, wrapper="dict"),
    Workload("VecNormalize", 4_000, wrapper="normalize"),
    Workload("images, 8 envs", 2_400, env=PONG, n_envs=8, settings={"buffer_size": 10_000}),
    Workload("images, 8 native envs", 2_400, env=PONG, n_envs=8, wrapper="native", settings={"buffer_size": 10_000}),
    Workload("a 12 x 12 grid", 2_000, wrapper="grid", settings={"buffer_size": 10_000}),
    Workload("3-step returns", 4_000, settings={"n_steps": 3}),
    *(Workload(name, 4_000, options={name: True}) for name in ("double_q", "dueling", "layer_norm", "auto_scale")),
    Workload("predict, one observation", 5_000, "predict"),
    Workload("predict, 4,096 observations", 200, "predict", n_envs=4096),
    Workload("predict, one image", 500, "predict", PONG, settings={"buffer_size": 100}),
    Workload("evaluate_policy", 20, "evaluate", "MountainCar-v0"),
    Workload("save and load a model", 20, "save"),
    Workload("save and load a Pong model", 4, "save", PONG, settings={"buffer_size": 100}),
    Workload("save and load a Pong buffer", 2, "save_buffer", PONG, settings={"buffer_size": 5_000}),
    Workload("zoo command, startup only", 1, "zoo"),
    Workload("zoo command, 10,000 steps", 10_000, "zoo"),
    Workload("two concurrent CartPole runs", 5_000, "concurrent"),
    replace(DEFAULTS[0], name="two concurrent runs, no arguments", task="concurrent", runners=("PPO", "NesPAQL")),
    Workload("two concurrent Pong runs", 400, "concurrent", PONG, settings={"buffer_size": 10_000}),
]

_GPU_RUNNERS = ("SB3", "SBX", "NesPAQL")
GPU = [
    replace(MAIN[3], count=1_000, runners=_GPU_RUNNERS),
    replace(
        MAIN[3],
        name="Pong, 16 subprocess envs, same replay ratio",
        count=2_400,
        n_envs=16,
        wrapper="subproc",
        settings=MAIN[3].settings | {"train_freq": 1, "gradient_steps": 4},
        runners=_GPU_RUNNERS,
    ),
    Workload(
        "Pong, 32 native envs, batch 256",
        19_200,
        env=PONG,
        n_envs=32,
        wrapper="native",
        settings=MAIN[3].settings | {"train_freq": 1, "batch_size": 256, "target_update_interval": 2000},
        runners=_GPU_RUNNERS,
    ),
    replace(MAIN[0], count=2_000, runners=_GPU_RUNNERS),
    replace(MAIN[1], count=2_048, runners=_GPU_RUNNERS),
]

SUITES = {"main": DEFAULTS + MAIN, "gpu": GPU, "options": OPTIONS, "priorities": MAIN, "scaling": MAIN, "wide": WIDE}
