import numpy as np
import pytest

from sb3_accelq import linear, tabular
from sb3_accelq.envs.counterexamples import StarEnv
from sb3_accelq.tabular.problems import create_random_mdp

THETA_SAMPLE = [[0.5], [1.0]], [[[1.0]], [[1.0]]]
ONE_HOT = np.eye(12).reshape(6, 2, 12)


def test_largest_whitening_matches_closed_form():
    # The modulus is 0.99 * 0.75 / (0.625 w + 1 - w).
    assert linear.largest_whitening(*THETA_SAMPLE, 0.99) == pytest.approx((1 - 0.7425) / 0.375, abs=2e-3)
    assert linear.contraction_modulus(*THETA_SAMPLE, 0.99, 0.5) == pytest.approx(0.7425 / 0.8125)


def test_one_hot_features_allow_full_whitening():
    assert linear.largest_whitening(ONE_HOT.reshape(12, 12), ONE_HOT[np.arange(12) % 5], 0.99) == 1


def test_star_contracts_but_is_unstable_at_full_whitening():
    phi = StarEnv().features
    sample = phi[:, 0], phi[[6] * 7]
    assert linear.contraction_modulus(*sample, 0.99, 1) == pytest.approx(0.99)
    assert linear.largest_whitening(*sample, 0.99) < 0.99


@pytest.mark.parametrize("width", [3, 60])
def test_contraction_modulus_matches_definition(width):
    for seed in range(10):
        phi = np.random.default_rng(seed).uniform(-0.3, 1, (10, 3, width)) / np.sqrt(width)
        features, next_features = phi[:, 0], phi[:, 1:]
        inverse = np.linalg.inv(0.9 * features.T @ features / 10 + 0.1 * np.eye(width))
        expected = 0.95 * np.abs(next_features @ inverse @ features.T).mean(axis=-1).max()
        assert linear.contraction_modulus(features, next_features, 0.95, 0.9) == pytest.approx(expected)
        assert (
            linear.contraction_modulus(
                features, next_features, 0.95, linear.largest_whitening(features, next_features, 0.95)
            )
            <= 1 + 1e-5
        )


def test_one_hot_fixed_point_is_q_star_at_reduced_discount():
    mdp = create_random_mdp(6, 2)
    for whitening, discount in [(0, 0.9 / 12), (1, 0.9)]:
        expected = tabular.solve(mdp, discount, tol=1e-10).q
        assert linear.fixed_point(mdp, ONE_HOT, 0.9, whitening).q == pytest.approx(expected, abs=1e-8)


def test_error_bound_matches_closed_form_and_holds():
    assert linear.error_bound(0.2, gamma=0.5, sigma=0.25, max_reward=2) == pytest.approx(0.4 + 3 * 1 / 0.25)
    mdp = create_random_mdp(6, 2)
    error = np.abs(linear.fixed_point(mdp, ONE_HOT, 0.3).q - tabular.solve(mdp, 0.3).q).max()
    assert 0 < error <= linear.error_bound(0, 0.3, 1 / 12, 1)
