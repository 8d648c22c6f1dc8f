"""Game names, human normalization and the Atari-5 estimate."""

import pandas as pd
import pytest

from sb3_accelq.experiments.reproduce import atari, atari_scores


def test_atari_5_matches_published_estimates():
    scores = atari_scores.list_references().pivot_table("score", ["agent", "steps"], "game")
    estimates = atari_scores.estimate_atari_5(atari_scores.normalize_scores(scores))
    expected = [65, 34, 34, 25, 45, 43]  # BBF, DQN, DreamerV3, MR.Q twice and Rainbow, from unrounded scores
    assert estimates.tolist() == pytest.approx(expected, abs=0.7)


def test_game_names_in_any_spelling():
    env_ids = atari.select_env_ids(["Pong", "ALE/Pong-v5", "battle-zone", "Atari-5"])
    assert env_ids[:3] == ["ALE/Pong-v5", "ALE/BattleZone-v5", "ALE/DoubleDunk-v5"] and len(env_ids) == 6
    assert len(atari.select_env_ids(list(atari_scores.SCORES.index))) == 57
    with pytest.raises(ValueError, match=r"Unknown game 'pongg'.*'pong'"):
        atari.select_env_ids(["pongg"])


def test_report_normalizes_mean_over_seeds(tmp_path):
    rows = [("ALE/Boxing-v5", 6.1), ("ALE/Boxing-v5", 30.1), ("ALE/Tetris-v5", 2)]
    evaluations = pd.DataFrame(rows, columns=["env", "mean_return"]).assign(label="NesPAQL", steps=1000)
    text = atari.format_scores(evaluations, tmp_path / "plot.png")
    assert "| NesPAQL | 1,000 | 18.1 (150%) | 2 |  |" in text and "| MR.Q | 500,000 | 93.7 (780%) |  |  |" in text
    assert (tmp_path / "plot.png").stat().st_size
