import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import linalg

from sb3_accelq import DivergenceError, lqr
from sb3_accelq.envs.linear_quadratic import LQREnv, SpringChainEnv
from sb3_accelq.lqr import regression
from sb3_accelq.lqr.solver import METHODS

CHAINS = [(2, 1), (6, 2)]


def compute_scipy_gain(env, gamma=1.0):
    A, B = np.sqrt(gamma) * env.A, np.sqrt(gamma) * env.B
    P = linalg.solve_discrete_are(A, B, env.Q, env.R, s=env.N)
    return np.linalg.solve(env.R + B.T @ P @ B, env.N.T + B.T @ P @ A)


def count_settling_iterations(solution, expected):
    errors = np.linalg.norm(solution.gains - expected, 2, axis=(1, 2))
    assert errors[-1] <= 0.1
    return np.flatnonzero(errors > 0.1)[-1] + 2


def create_random_plant(seed, radius):
    rng = np.random.default_rng(seed)
    n, m = rng.integers(1, 5), rng.integers(1, 3)
    A, root = rng.normal(size=(n, n)), rng.normal(size=(n + m, n + m))
    cost = root @ root.T + 0.1 * np.eye(n + m)
    A *= radius / np.abs(np.linalg.eigvals(A)).max()
    return LQREnv(A, rng.normal(size=(n, m)), cost[:n, :n], cost[n:, n:], cost[:n, n:])


def test_riccati_iterates_match_closed_form():
    solution = lqr.riccati(1, 1, 1, 1)  # the iterates are ratios of Fibonacci numbers
    assert solution.gains[:4].ravel() == pytest.approx([0, 1 / 2, 3 / 5, 8 / 13])
    assert solution.converged and solution.gain.item() == pytest.approx((np.sqrt(5) - 1) / 2)


@pytest.mark.parametrize("gamma", [1.0, 0.9])
@pytest.mark.parametrize("radius", [0.5, 1.0, 2.0])
def test_methods_match_scipy_on_random_plants(radius, gamma):
    for seed in range(5):
        env = create_random_plant(seed, radius)
        data = lqr.collect(env, 200, seed=seed)
        solutions = [lqr.fit(*data, method, gamma=gamma) for method in METHODS]
        for solution in (*solutions, lqr.riccati(env.A, env.B, env.Q, env.R, env.N, gamma=gamma)):
            assert solution.converged and len(solution.gains) == solution.iterations
            np.testing.assert_allclose(solution.gain, compute_scipy_gain(env, gamma), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("chain", CHAINS)
def test_policy_iteration_solves_chains_in_ten_iterations(chain):
    for task_seed in range(10):
        env = SpringChainEnv(*chain, task_seed)
        solution, expected = lqr.learn(env, seed=task_seed), compute_scipy_gain(env)
        assert solution.converged and count_settling_iterations(solution, expected) <= 10
        np.testing.assert_allclose(solution.gain, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("chain", "task_seeds"), [((2, 1), range(3)), ((6, 2), [0])])
def test_safeguarded_momentum_is_not_slower_than_plain(chain, task_seeds):
    for task_seed in task_seeds:
        env = SpringChainEnv(*chain, task_seed)
        data, expected = lqr.collect(env, seed=0), compute_scipy_gain(env)
        solutions = [lqr.fit(*data, method, tol=1e-4) for method in ("plain", "heavy_ball", "nesterov")]
        plain, *accelerated = (count_settling_iterations(solution, expected) for solution in solutions)
        assert all(solution.converged for solution in solutions) and max(accelerated) <= 1.1 * plain


@pytest.mark.parametrize("method", ["heavy_ball", "nesterov"])
def test_momentum_without_safeguard_fails_on_chain(method):
    env = SpringChainEnv()
    try:
        solution = lqr.learn(env, method, seed=0, safeguard=False, max_iterations=3000)
    except DivergenceError:
        return
    assert not solution.converged and np.abs(solution.gains[-100:] - compute_scipy_gain(env)).max() > 0.1


@pytest.mark.parametrize("chain", CHAINS)
def test_learn_supports_dm_control(chain):
    pytest.importorskip("dm_control.suite")
    gym.register_envs(pytest.importorskip("shimmy"))
    env = gym.make("dm_control/lqr-lqr_{}_{}-v0".format(*chain), task_kwargs={"random": 3})
    solution = lqr.learn(env, seed=0)
    assert solution.converged
    np.testing.assert_allclose(solution.gain, compute_scipy_gain(SpringChainEnv(*chain, 3)), atol=1e-6, rtol=0)


def test_process_noise_adds_no_bias():
    env = LQREnv(0.9, 1, 1, 1, noise_std=0.3)
    assert lqr.learn(env, total_timesteps=10_000, seed=0).gain == pytest.approx(compute_scipy_gain(env), abs=0.02)


def create_noisy_dataset(seed, noise, length=2000):
    env = LQREnv([[0.95, 0.04], [0.03, 0.96]], [[0.1], [0]], np.diag([0.1, 1]), 0.1)
    rng, x, rows = np.random.default_rng(seed), np.ones(2), []
    for u, disturbance in zip(rng.normal(size=(length, 1)), rng.normal(0, noise, (length, 2)), strict=True):
        u = u - 0.5 * x[:1]
        rows.append((x, u, x @ env.Q @ x + u @ env.R @ u, x := env.A @ x + env.B @ u + disturbance))
    return env, [np.array(column) for column in zip(*rows, strict=True)]


@pytest.mark.filterwarnings("error")
def test_noisy_fit_matches_least_squares_and_error_estimate():
    errors, estimates = [], []
    for seed in range(100, 120):
        env, (x, u, costs, y) = create_noisy_dataset(seed, 0.1)
        solution, expected = lqr.fit(x, u, costs, y), compute_scipy_gain(env)
        design = np.column_stack([x, u, np.ones(len(x))])
        fitted = np.linalg.lstsq(design, y)[0].T
        np.testing.assert_allclose(
            solution.gain, compute_scipy_gain(LQREnv(fitted[:, :2], fitted[:, 2], env.Q, env.R)), 1e-6
        )
        relative_residuals = (y - design @ fitted.T).std(axis=0) / (y - x).std(axis=0)
        assert solution.dynamics_error == pytest.approx(relative_residuals.max()) and solution.cost_error < 1e-9
        errors.append(np.linalg.norm(solution.gain - expected) / np.linalg.norm(expected))
        estimates.append(solution.gain_error)
    assert np.linalg.norm(estimates) == pytest.approx(np.linalg.norm(errors), rel=0.35)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gamma", [1, 0.9])
@pytest.mark.parametrize("size", [20, 1e5])
def test_setpoint_changes_only_offset(size, gamma):
    for seed in range(5):
        env, rng = create_random_plant(seed, 1.1), np.random.default_rng(seed)
        x, u, costs, y = lqr.collect(env, 200, seed=seed)
        setpoint, action_offset = size * rng.normal(size=x.shape[1]), size * rng.normal(size=u.shape[1])
        solution = lqr.fit(x + setpoint, u + action_offset, costs + 7, y + setpoint, METHODS[seed % 4], gamma=gamma)
        np.testing.assert_allclose(solution.gain, compute_scipy_gain(env, gamma), rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(solution.setpoint, setpoint, atol=1e-5)
        np.testing.assert_allclose(solution.offset - solution.gain @ setpoint, action_offset, atol=1e-5)


def test_setpoint_accounts_for_action_cost():
    x, u = np.random.default_rng(0).normal(size=(2, 50))
    solution = lqr.fit(x, u, (x - 10) ** 2 + u**2, 0.5 * x + u)
    # At equilibrium u = x / 2, and (x - 10)^2 + x^2 / 4 has its minimum at 8.
    assert solution.setpoint == pytest.approx([8]) and solution.offset - solution.gain[0] * 8 == pytest.approx([4])


def test_iterates_match_paper_projection():
    x, u, costs, y = lqr.collect("AccelQ/LQR-v0", 100, seed=0)
    products = np.array([np.outer(z, z).ravel() for z in np.hstack([x, u])])
    H, value, gains = np.zeros((3, 3)), np.zeros((2, 2)), []
    for _ in range(10):
        H += 0.9 * (np.linalg.lstsq(products, costs + (y @ value * y).sum(axis=1))[0].reshape(3, 3) - H)
        gains.append(H[2:, :2] / H[2, 2])
        value = H[:2, :2] - H[:2, 2:] @ gains[-1]
    np.testing.assert_allclose(lqr.fit(x, u, costs, y, "plain", max_iterations=10).gains, gains, atol=1e-8)


def test_fit_is_accurate_on_growing_trajectory():
    env, x, rows = LQREnv([[1.2, 0.1], [0, 0.7]], [[0], [1]], np.eye(2), 1), np.ones(2), []
    for u in np.random.default_rng(0).normal(size=(200, 1)):
        rows.append((x, u, x @ x + u @ u, x := env.A @ x + env.B @ u))
    np.testing.assert_allclose(lqr.fit(*zip(*rows, strict=True)).gain, compute_scipy_gain(env), rtol=1e-6)


def test_blockwise_fit_matches_single_block(monkeypatch):
    _, dataset = create_noisy_dataset(0, 0.1, 300)
    expected = lqr.fit(*dataset)
    monkeypatch.setattr(regression, "_BLOCK_SIZE", 100)
    np.testing.assert_allclose(lqr.fit(*map(pd.DataFrame, dataset)).gain, expected.gain, rtol=1e-8)


@pytest.mark.parametrize(
    ("step", "cost", "message"),
    [
        (lambda x, u: x + np.sin(2 * x) + u, lambda x, u: x**2 + u**2, "next_states is not linear"),
        (lambda x, u: x + u.clip(-0.5, 0.5), lambda x, u: x**2 + u**2, "next_states is not linear"),
        (lambda x, u: 0.9 * x + u + 0.3 * x * u, lambda x, u: x**2 + u**2, "next_states is not linear"),
        (lambda x, u: x + u, lambda x, u: np.abs(x) + 0.1 * u**2, "costs is not quadratic"),
        (lambda x, u: 0.9 * x + np.random.default_rng(1).normal(size=len(x)), lambda x, u: x**2 + u**2, "too noisy"),
    ],
)
def test_fit_warns_on_model_mismatch(step, cost, message):
    x, u = np.random.default_rng(0).normal(size=(2, 500))
    with pytest.warns(UserWarning, match=message):
        lqr.fit(x, u, cost(x, u), step(x, u))


def test_fit_warns_on_sensor_noise():
    _, (x, u, costs, y) = create_noisy_dataset(0, 0)
    noise = np.random.default_rng(1).normal(0, 0.02, (len(x) + 1, 2))
    with pytest.warns(UserWarning, match="sensor noise"):
        lqr.fit(x + noise[:-1], u, costs, y + noise[1:])


def test_fit_warns_on_rows_spanning_reset():
    x, u, costs, _ = lqr.collect("AccelQ/LQR-v0", 1000, seed=0)
    with pytest.warns(UserWarning, match="rows of next_states .* row 99 "):
        lqr.fit(x[:-1], u[:-1], costs[:-1], x[1:])


@pytest.mark.filterwarnings("error")
def test_gain_is_scale_invariant():
    for seed in range(12):
        env, rng = create_random_plant(seed, 1.1), np.random.default_rng(seed)
        x, u, costs, y = lqr.collect(env, 200, seed=seed)
        s, a = (10 ** rng.uniform(-6, 6, column.shape[1]) for column in (x, u))
        fitted = lqr.fit(x * s, u * a, costs * 10 ** rng.uniform(-6, 6), y * s, METHODS[seed % 4])
        matrices = env.A * s[:, None] / s, env.B * s[:, None] / a, env.Q / np.outer(s, s), env.R / np.outer(a, a)
        for solution in (fitted, lqr.riccati(*matrices, env.N / np.outer(s, a))):
            assert solution.converged
            np.testing.assert_allclose(solution.gain * s / a[:, None], compute_scipy_gain(env), rtol=1e-6, atol=1e-6)


def test_spectral_radius_reports_discounted_instability():
    solution = lqr.riccati(1.1, 1, 1e-3, 1, gamma=0.5)
    assert solution.converged and solution.spectral_radius == pytest.approx(1.1 - solution.gain.item(), abs=1e-12)
    assert solution.spectral_radius > 1


def test_variable_limit_is_checked_before_stepping():
    env = LQREnv(np.eye(120) / 2, np.ones((120, 1)), np.eye(120), 1)
    env.step = None
    for call in (lambda: lqr.learn(env), lambda: lqr.fit(np.ones((9, 120)), [1] * 9, [1] * 9, np.ones((9, 120)))):
        with pytest.raises(ValueError, match=r"121 state and action variables .* limit is 64"):
            call()


def test_collect_respects_action_bounds():
    plant = LQREnv(0.9, 1, 1, 1)
    env = gym.wrappers.TransformAction(plant, lambda action: action - 15, gym.spaces.Box(12, 18, (1,), np.float64))
    solution = lqr.learn(env, total_timesteps=200, seed=0)
    assert solution.gain == pytest.approx(compute_scipy_gain(plant)) and solution.offset == pytest.approx([15])


def test_early_stop_is_not_converged():
    assert not lqr.learn(SpringChainEnv(), "plain", seed=0, max_iterations=50).converged


@pytest.mark.parametrize("growth", [1.0, 1.2])
def test_unstabilizable_plant_raises(growth):
    matrices = np.diag([growth, 0.5]), [[0], [1]], np.eye(2), 1
    with pytest.raises(ValueError, match="not stabilizable"):
        lqr.riccati(*matrices)
    for method in METHODS:
        with pytest.raises(ValueError, match="not stabilizable"):
            lqr.learn(LQREnv(*matrices), method, total_timesteps=300, seed=0)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x, u, c, y: (x[:5], u[:5], c[:5], y[:5]), "too few transitions"),
        (lambda x, u, c, y: (x, x @ [1, 2], c, y), "insufficient excitation"),
        (lambda x, u, c, y: (x, np.sign(u), c, y), "insufficient excitation"),
        (lambda x, u, c, y: (x, u[1:], c, y), "as many rows"),
        (lambda x, u, c, y: (x, u, c, y[:, :1]), "next_states must have shape"),
        (lambda x, u, c, y: (x, u, c * np.nan, y), "costs must be finite"),
        (lambda x, u, c, y: (x, u, -c, y), "costs are negated rewards"),
    ],
)
def test_fit_rejects_invalid_transitions(corrupt, message):
    with pytest.raises(ValueError, match=message):
        lqr.fit(*corrupt(*lqr.collect("AccelQ/LQR-v0", 300, seed=0)))
