"""NesPAQL's default configuration on any Atari games, beside published agents."""

import math
import re
from pathlib import Path

import ale_py  # noqa: F401 (registers the games)
import gymnasium as gym
import pandas as pd
from matplotlib.figure import Figure

from sb3_accelq.checks import get_spelling_hint
from sb3_accelq.experiments.compare.report import append_section
from sb3_accelq.experiments.compare.study import compare_algorithms
from sb3_accelq.experiments.reproduce.atari_scores import ATARI_5, estimate_atari_5, list_references, normalize_scores
from sb3_accelq.experiments.tables import format_number, format_table
from sb3_accelq.files import atomic_write

ALGO, CONTROL = "NesPAQL=nespaql", "No momentum=nespaql beta1:0 beta2:0"
EVAL_FRACTIONS = (0.2, 0.4, 1)  # of the run's steps
EVAL_EPISODES, EVAL_ENVS, QUICK_STEPS = 10, 5, 192
FIRST_SEED = 110  # the hyperparameters were tuned on other seeds
_CAPTION = (
    "Mean game scores, and in parentheses percentages from random play to a human's. Atari-5 estimates the median "
    "percentage over 57 games, and needs all five of its games. Fewer than 10 seeds are too few for a claim.\n"
)


def select_env_ids(games: list[str]) -> list[str]:
    """Resolve the names of games to their envs with sticky actions.

    :param games: each a name in any spelling, such as "battle_zone", "BattleZone" or "ALE/BattleZone-v5", or "atari-5"
    :return: env ids without duplicates
    """

    def normalize_name(name: str) -> str:
        return re.sub(r"^ale/|-v5$|[\W_]", "", name.strip().lower())

    env_ids = {normalize_name(env_id): env_id for env_id in gym.registry if re.fullmatch(r"ALE/\w+-v5", env_id)}
    names = [
        normalize_name(each) for game in games for each in (ATARI_5 if normalize_name(game) == "atari5" else [game])
    ]
    for name in (name for name in names if name not in env_ids):
        raise ValueError(f"Unknown game {name!r} in --games.{get_spelling_hint(name, env_ids)}")
    return [env_ids[name] for name in dict.fromkeys(names)]


def run_experiment(
    games: list[str],
    n_seeds: int,
    n_steps: int,
    has_control: bool,
    jobs: int,
    output_dir: Path,
    quick: bool,
    zoo_args: list[str],
) -> tuple[Path, int]:
    """Train on each game, and write a report. Finished runs in `output_dir` are reused.

    :param games: see `select_env_ids`
    :param n_seeds: number of seeds per game
    :param n_steps: steps per run
    :param has_control: whether to repeat each run with both betas at 0
    :param jobs: number of concurrent runs
    :param output_dir: directory for the runs and the report
    :param quick: whether to use very short runs, as a smoke test
    :param zoo_args: additional arguments for `rl_zoo3.train`
    :return: the path of the report, and the number of failed runs
    """
    n_steps, fractions, n_episodes = (QUICK_STEPS, [1], 1) if quick else (n_steps, EVAL_FRACTIONS, EVAL_EPISODES)
    path, n_failed = compare_algorithms(
        [ALGO, CONTROL] if has_control else [ALGO],
        select_env_ids(games),
        range(FIRST_SEED, FIRST_SEED + n_seeds),
        output_dir,
        jobs=jobs,
        zoo_args=["--n-eval-envs", str(min(n_episodes, EVAL_ENVS)), *zoo_args],
        n_timesteps=n_steps,
        eval_steps=[math.ceil(fraction * n_steps) for fraction in fractions],
        eval_episodes=n_episodes,
    )
    if len(evaluations := pd.read_csv(path.with_name("evaluations.csv"))):
        append_section(path, "Human-normalized scores", format_scores(evaluations, path.with_name("references.png")))
    return path, n_failed


def format_scores(evaluations: pd.DataFrame, plot_path: Path) -> str:
    """Tabulate and plot the mean scores beside the published ones.

    :param evaluations: the contents of a comparison's `evaluations.csv`
    :param plot_path: the PNG file to write
    :return: Markdown
    """
    own = evaluations.rename(columns={"label": "agent", "mean_return": "score"})
    own["game"] = [gym.spec(env_id).kwargs["game"] for env_id in own["env"]]
    games, references = list(own["game"].unique()), list_references()
    table = pd.concat([own, references[references["game"].isin(games)]])
    scores = table.pivot_table("score", ["agent", "steps"], "game", sort=False)[games]
    normalized = normalize_scores(scores)
    estimates = estimate_atari_5(normalized)
    _plot_curves(normalized.assign(**{"Atari-5": estimates}).dropna(axis=1, how="all"), set(own["agent"]), plot_path)
    rows = []
    for (agent, steps), row in scores.iterrows():
        cells = map(_format_cell, row, normalized.loc[agent, steps])
        rows.append([agent, f"{steps:,}", *cells, _format_cell(round(estimates[agent, steps], 1), math.nan)])
    header = ["Agent", "Steps", *games, "Atari-5"]
    return "\n".join([_CAPTION, format_table(header, rows), f"![Human-normalized scores]({plot_path.name})\n"])


def _format_cell(score: float, percentage: float) -> str:
    return "" if math.isnan(score) else format_number(score) + f" ({percentage:.0f}%)" * (not math.isnan(percentage))


def _plot_curves(normalized: pd.DataFrame, own_agents: set[str], path: Path) -> None:
    row_count, lines = max(-(-normalized.shape[1] // 3), 1), {}
    figure = Figure((11, 0.6 + 3 * row_count), layout="constrained")
    for index, (name, column) in enumerate(normalized.items(), 1):
        axes = figure.add_subplot(row_count, 3, index, title=name, xlabel="steps", ylabel="% of human", xscale="log")
        for color, (agent, curve) in enumerate(column.groupby("agent", sort=False)):
            style = "o-" if agent in own_agents else "x:"
            (lines[agent],) = axes.plot(curve.droplevel("agent").sort_index(), style, color=f"C{color}")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=7, frameon=False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=90)
