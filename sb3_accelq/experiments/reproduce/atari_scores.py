"""Published Atari scores, human normalization and the Atari-5 estimate."""

from pathlib import Path

import numpy as np
import pandas as pd

# Atari-5 (Aitchison et al., 2023) predicts the median over 57 games. These weights are fitted to the data it publishes.
ATARI_5 = {"battle_zone": 0.3820, "double_dunk": 0.0679, "name_this_game": 0.3108, "phoenix": 0.1241, "qbert": 0.0805}
SCORES = pd.read_csv(Path(__file__).with_suffix(".csv"), comment="#", index_col="game")


def list_references() -> pd.DataFrame:
    """List the published agents' scores.

    :return: a table with the columns agent, steps, game and score
    """
    table = SCORES.drop(columns=["Random", "Human"]).melt(var_name="agent", value_name="score", ignore_index=False)
    table[["agent", "steps"]] = table["agent"].str.split("@", expand=True)
    return table.dropna().astype({"steps": int}).reset_index()


def normalize_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Convert game scores to percentages, where random play is 0 and a human 100.

    :param scores: a table with one column for each game
    :return: the same table, with NaN for a game that has no published baseline
    """
    baselines = SCORES.reindex(scores.columns)
    return 100 * (scores - baselines["Random"]) / (baselines["Human"] - baselines["Random"])


def estimate_atari_5(normalized: pd.DataFrame) -> pd.Series:
    """Estimate the median human-normalized score over 57 games.

    :param normalized: a result of `normalize_scores`
    :return: one percentage for each row, which is NaN if one of the five games is missing
    """
    logarithms = np.log10(1 + normalized.reindex(columns=list(ATARI_5)).clip(lower=0))
    return 10 ** (logarithms @ pd.Series(ATARI_5)) - 1
