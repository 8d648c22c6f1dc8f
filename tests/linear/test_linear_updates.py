import math

import gymnasium as gym
import numpy as np
import pytest

from sb3_accelq import DivergenceError, linear, tabular
from sb3_accelq.envs import resolve_env
from sb3_accelq.envs.finite import FiniteMDPEnv
from sb3_accelq.tabular.problems import create_random_mdp

COUNTEREXAMPLES = {"AccelQ/ThetaTwoTheta-v0": 2, "AccelQ/Star-v0": 7}
WEAR = np.arange(10)


class TransitionRecorder(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.transitions = []

    def reset(self, **kwargs):
        self.observation, info = super().reset(**kwargs)
        return self.observation, info

    def step(self, action):
        result = super().step(action)
        self.transitions.append((self.observation, action, result[1], result[0], result[2]))
        self.observation = result[0]
        return result


def compute_naive_weights(learner_class, phi, transitions, decay_steps, whitening=0.0):
    """Apply the papers' update rules, with gamma 0.9 and learning rates of 0.3 (main) and 0.1 (auxiliary)."""
    v, u = np.zeros((2, phi.shape[-1]))
    powers = {linear.QLearning: (1, 1), linear.GreedyGQ: (1, 0.8), linear.CoupledQ: (0.8, 1)}[learner_class]
    for step, (state, action, reward, next_state, terminated) in enumerate(transitions):
        main, auxiliary = np.array([0.3, 0.1]) / (1 + step / decay_steps) ** np.array(powers)
        features, next_features = phi[state, action], phi[next_state] * (not terminated)
        error = reward + 0.9 * (next_features @ (u if learner_class is linear.CoupledQ else v)).max() - features @ v
        v_step, u_step = error * features, 0
        if learner_class is linear.GreedyGQ:
            v_step, u_step = (
                v_step - 0.9 * (features @ u) * next_features[(next_features @ v).argmax()],
                (error - features @ u) * features,
            )
        elif learner_class is linear.CoupledQ:
            u_step = features * (features @ v - whitening * features @ u) - (1 - whitening) * u
        v, u = v + main * v_step, u + auxiliary * u_step
    return v


def create_terminating_env(seed=0):
    mdp = create_random_mdp(5, 3, seed=seed)
    return gym.wrappers.TimeLimit(FiniteMDPEnv(0.9 * mdp.transitions, mdp.rewards), 7)


@pytest.mark.parametrize("decay_steps", [math.inf, 50])
@pytest.mark.parametrize("layout", ["pairs", "states", "function", "one_hot"])
@pytest.mark.parametrize(
    ("learner_class", "settings"),
    [
        (linear.QLearning, {}),
        (linear.GreedyGQ, {"auxiliary_rate": 0.1}),
        (linear.CoupledQ, {"tau": 0.1, "whitening": 0}),
        (linear.CoupledQ, {"tau": 0.1, "whitening": 0.6}),
    ],
)
def test_updates_match_naive_implementation(learner_class, settings, layout, decay_steps):
    table = np.random.default_rng(0).uniform(-0.5, 0.5, (5, 3, 4))
    features, phi = {
        "pairs": (table, table),
        "states": (table[:, 0], np.array([np.kron(np.eye(3), row) for row in table[:, 0]])),
        "function": (lambda state: table[state], table),
        "one_hot": (linear.OneHot(), np.eye(15).reshape(5, 3, 15)),
    }[layout]
    env = TransitionRecorder(create_terminating_env())
    model = learner_class(env, features, 0.3, gamma=0.9, decay_steps=decay_steps, seed=0, **settings).learn(200)
    expected = compute_naive_weights(learner_class, phi, env.transitions, decay_steps, settings.get("whitening", 0))
    np.testing.assert_allclose(model.weights, expected, atol=1e-12)
    np.testing.assert_allclose(model.q_values(np.arange(5)), phi @ expected, atol=1e-12)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("env_id", ["MountainCar-v0", "FrozenLake-v1", "CliffWalking-v1", "AccelQ/Star-v0"])
def test_compiled_stepper_matches_gymnasium(env_id, replay):
    envs = resolve_env(env_id), gym.Wrapper(resolve_env(env_id))
    settings = {"whitening": 0.5, "epsilon": 1, "replay": replay, "buffer_size": 300, "seed": 0}
    compiled, interpreted = (linear.CoupledQ(env, **settings).learn(3000) for env in envs)
    assert compiled.weights.any() and compiled.episode_returns == interpreted.episode_returns
    np.testing.assert_allclose(compiled.weights, interpreted.weights, atol=1e-9)


def test_gaussian_grid_matches_formula():
    model = linear.QLearning("MountainCar-v0", linear.GaussianGrid(4, 0.3))
    model.weights[:] = np.random.default_rng(0).normal(size=48)
    position, velocity = -0.3, 0.02
    gaussians = np.exp(
        -(((position - np.linspace(-0.975, 0.375, 4)[:, None]) / 0.54) ** 2) / 2
        - ((velocity - np.linspace(-0.0525, 0.0525, 4)) / 0.042) ** 2 / 2
    )
    expected = model.weights.reshape(3, 16) @ gaussians.ravel() / np.linalg.norm(gaussians)
    assert model.q_values([position, velocity]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("env_id", "n_states"), COUNTEREXAMPLES.items())
def test_q_learning_diverges_and_coupled_q_converges(env_id, n_states):
    states = np.arange(n_states)
    for seed in range(10):
        with pytest.warns(RuntimeWarning, match="diverging"):
            assert np.abs(linear.QLearning(env_id, seed=seed).learn(20_000).q_values(states)).max() > 1e3
        for whitening in (0, None):
            model = linear.CoupledQ(env_id, whitening=whitening, seed=seed).learn(200_000)
            assert np.abs(model.q_values(states)).max() < 1e-4


def test_overflow_raises_divergence_error():
    with pytest.raises(DivergenceError, match="no longer finite"):
        linear.QLearning("AccelQ/ThetaTwoTheta-v0", learning_rate=1, decay_steps=math.inf, seed=0).learn(30_000)


def test_coupled_q_solves_frozen_lake():
    q_star, states = tabular.solve("FrozenLake-v1", tol=1e-9).q, np.arange(16)
    for seed in range(10):
        actions, _ = linear.CoupledQ("FrozenLake-v1", seed=seed).learn(1_000_000).predict(states, deterministic=True)
        assert q_star[states, actions] == pytest.approx(q_star.max(axis=1), abs=1e-8)


@pytest.mark.filterwarnings("ignore:.*lowered its whitening")
def test_coupled_q_is_bounded_on_large_random_features():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        features = rng.normal(size=(5, 3, 3)) * rng.lognormal(2, 1, (5, 3, 1))
        model = linear.CoupledQ(create_terminating_env(seed), features, epsilon=1, seed=seed).learn(30_000)
        assert np.abs(model.q_values(np.arange(5))).max() < 100  # the bound on any policy's value


def test_coupled_q_solves_mountain_car_at_full_whitening():
    models = [linear.CoupledQ("MountainCar-v0", seed=seed).learn(200_000, max_episodes=1000) for seed in range(10)]
    assert np.mean([model.evaluate(seed=0) for model in models]) > -115
    assert {model.whitening for model in models} == {1}


@pytest.mark.parametrize("features", [None, np.eye(10), np.exp(-((WEAR[:, None] / 9 - np.linspace(0, 1, 5)) ** 2) * 8)])
def test_coupled_q_solves_machine_replacement(features):
    transitions = np.zeros((10, 2, 10))
    transitions[:, 0], transitions[:, 1, 0] = 0.5 * np.eye(10) + 0.5 * np.eye(10)[np.minimum(WEAR + 1, 9)], 1
    rewards = np.column_stack([-2 * WEAR, np.full(10, -25)])

    def evaluate_policy(policy):
        return np.linalg.solve(np.eye(10) - 0.99 * transitions[WEAR, policy], rewards[WEAR, policy])[0]

    best = max(evaluate_policy((threshold <= WEAR).astype(int)) for threshold in range(11))
    for seed in range(10):
        env = gym.make("AccelQ/FiniteMDP-v0", transitions=transitions, rewards=rewards)
        policy, _ = linear.CoupledQ(env, features, seed=seed).learn(200_000).predict(WEAR, deterministic=True)
        assert evaluate_policy(policy) > 1.1 * best  # never replacing costs 2.5 times the best


def test_whitening_reduction_warns():
    env = FiniteMDPEnv([[[0, 1]], [[0, 1]]], [[1], [1]], [0.5, 0.5])
    with pytest.warns(UserWarning, match="lowered its whitening"):
        model = linear.CoupledQ(gym.wrappers.TimeLimit(env, 1), [[0.5], [1]], seed=0).learn(20_000)
    assert model.whitening == pytest.approx(2 / 3, abs=0.05)  # where 0.75 / (0.625 w + 1 - w) is 1


@pytest.mark.parametrize("whitening", [0, 0.8])
def test_fit_converges_to_fixed_point(whitening):
    mdp, features = create_random_mdp(4, 2, branching=1), np.random.default_rng(0).uniform(0, 0.7, (4, 2, 2))
    states, actions = np.divmod(np.arange(8), 2)
    dataset = states, actions, mdp.rewards.ravel(), mdp.transitions.indices, np.zeros(8)
    env = FiniteMDPEnv(mdp.transitions, mdp.rewards)
    model = linear.CoupledQ(env, features, whitening=whitening, decay_steps=300, seed=0).fit(*dataset, 500_000)
    limit = linear.fixed_point(mdp, features, whitening=whitening)
    assert model.target_weights == pytest.approx(limit.u, abs=0.03)
    assert model.q_values(np.arange(4)) == pytest.approx(limit.q, abs=0.03)


def test_callback_and_max_episodes_stop_training():
    model = linear.QLearning("MountainCar-v0", seed=0)
    assert model.learn(10_000, callback=lambda m: m.num_timesteps < 300, callback_interval=100).num_timesteps == 300
    assert model.learn(10_000, max_episodes=2).num_timesteps == 700 and model.episode_returns == [-200] * 3


def test_evaluate_in_callback_resets_training_episode():
    env = TransitionRecorder(gym.make("MountainCar-v0", max_episode_steps=60))
    linear.QLearning(env, seed=0).learn(51, callback=lambda model: model.evaluate(1), callback_interval=50)
    assert len(env.transitions) == 111 and env.transitions[-1][0][1] == 0


def test_predict_respects_epsilon_and_action_start():
    env = gym.wrappers.TransformAction(
        create_terminating_env(), lambda action: action - 4, gym.spaces.Discrete(3, start=4)
    )
    model = linear.QLearning(env, initial_weights=np.tile([0, 1, 0], 5), epsilon=0.6, seed=0)
    assert model.predict(2, deterministic=True) == (5, None)
    assert (model.predict(np.zeros(3000))[0] == 5).mean() == pytest.approx(0.6, abs=0.03)


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("Pendulum-v1", {}, "action space must be Discrete"),
        ("CartPole-v1", {}, "unbounded"),
        ("FrozenLake-v1", {"features": np.ones((3, 2))}, "features must have shape"),
        ("FrozenLake-v1", {"features": lambda state: [np.nan]}, "features must be finite"),
        ("FrozenLake-v1", {"features": linear.OneHot}, "features must be"),
        ("FrozenLake-v1", {"whitening": 2}, "whitening"),
        ("FrozenLake-v1", {"behavior": [1, -1, 0, 0]}, "behavior"),
    ],
)
def test_constructor_rejects_invalid_arguments(env_id, settings, message):
    with pytest.raises(ValueError, match=message):
        linear.CoupledQ(env_id, **settings)


def test_non_finite_reward_raises():
    with pytest.raises(DivergenceError, match="reward"):
        linear.QLearning(gym.wrappers.TransformReward(create_terminating_env(), lambda _: np.nan)).learn(10)
