"""A large Discrete observation is looked up in a table, of which an update changes only the used rows."""

import io

import numpy as np
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv, fix_sampled_batch, sample_batch

from sb3_accelq import FastDQN, NesPAQL
from sb3_accelq.dqn.networks.extractors import EmbeddingExtractor


class StateLabelEnv(NoiseEnv):
    """Visits 40 of 3,000 states, and rewards the action `state % 3`."""

    def __init__(self):
        super().__init__(spaces.Discrete(3000, start=-5))

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.state = 73 * self.np_random.integers(40) - 5
        return self.state, {}

    def step(self, action):
        return self.state, float(action == self.state % 3), True, False, {}


def test_embedding_updates_only_used_rows():
    model, states = NesPAQL("MlpPolicy", StateLabelEnv(), seed=0, device="cpu"), 73 * np.arange(40) - 5
    initial = model.q_net.features_extractor.table.detach().clone()
    model.learn(1200).save(file := io.BytesIO())
    loaded = NesPAQL.load(file)
    table = loaded.q_net.features_extractor.table
    assert table is loaded.q_net_target.features_extractor.table and type(loaded.learner).__name__ == "FusedLearner"
    np.testing.assert_array_equal(np.flatnonzero((table != initial).any(1)), states + 5)
    assert (loaded.predict(states, deterministic=True)[0] == states % 3).mean() > 0.9
    np.testing.assert_allclose(loaded.q_net(th.tensor(states)).detach(), loaded.predict_q_values(states), atol=1e-5)


def test_embedding_step_matches_autograd(every_learner):
    policy_kwargs = {"features_extractor_class": EmbeddingExtractor}
    settings = {"learning_starts": 10**6, "max_grad_norm": 1e9, "seed": 0, "device": every_learner}
    model = FastDQN("MlpPolicy", StateLabelEnv(), policy_kwargs=policy_kwargs, **settings).learn(100)
    fix_sampled_batch(model, batch := sample_batch(model, 50))  # with repeated states
    table = model.q_net.features_extractor.table
    q_values = model.q_net(th.tensor(batch.observations, device=model.device))[range(50), batch.actions]
    (gradient,) = th.autograd.grad(th.nn.functional.smooth_l1_loss(q_values, q_values.new_tensor(batch.rewards)), table)
    before = table.detach().clone()
    model.train(1, 50)
    th.testing.assert_close(
        model.policy.optimizer.state[table]["exp_avg_sq"], gradient**2 / 1000, rtol=1e-2, atol=1e-15
    )
    assert ((table - before) * gradient).max() <= 0 > ((table - before) * gradient).min()
