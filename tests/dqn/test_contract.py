"""Every learner applies the user's modifications. Stock DQN with the same modification is the oracle."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ALGORITHMS, MaskedNoiseEnv, NoiseEnv, get_parameter_vector, sample_batch, with_dqn_defaults
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn
from torch.nn.utils import prune

from sb3_accelq import FastDQN, NesPAQL, attach_masks
from sb3_accelq.replay import CompactReplayBuffer

OBSERVATIONS = np.random.default_rng(0).normal(size=(200, 5)).astype(np.float32)


class ActionIndependentEnv(NoiseEnv):
    """Ignores the action, so that both models collect the same transitions."""

    def __init__(self, sign=1):
        super().__init__()
        self.sign = sign

    def step(self, action):
        obs, reward, *rest = super().step(0)
        return obs, self.sign * reward, *rest


class LatestTransitionsBuffer(ReplayBuffer):
    """Samples deterministically, because the two models use different random generators."""

    def sample(self, batch_size, env=None):
        rows = (self.pos - 1 - np.arange(batch_size)) % self.size()
        self.actions[rows, 0, 0] = rows % 3
        return self._get_samples(rows, env)


class ModifyAtStep(BaseCallback):
    def __init__(self, step, change):
        super().__init__()
        self.step, self.change, self.modes = step, change, set()

    def _on_rollout_start(self):
        if self.model.num_timesteps == self.step:
            self.change(self.model)

    def _on_step(self):
        self.modes |= {module.training for module in self.model.policy.q_net.modules()}
        return True


def create_setter(name, value):
    return lambda model: setattr(model, name, value)


def create_optimizer_setter(optimizer_class, **options):
    return lambda model: setattr(model.policy, "optimizer", optimizer_class(model.q_net.parameters(), **options))


def reset_last_layer(model):
    for parameter in model.q_net.q_net[-1].parameters():
        parameter.data.fill_(0.1)
        del model.policy.optimizer.state[parameter]


def replace_moments(model):
    for state in model.policy.optimizer.state.values():
        state["exp_avg_sq"] = state["exp_avg_sq"] * 100


def take_manual_step(model):
    model.policy.optimizer.zero_grad()
    model.q_net(th.ones(1, 5, device=model.device)).sum().backward()
    model.policy.optimizer.step()


def swap_env(model):
    env = make_vec_env(lambda: ActionIndependentEnv(-1), seed=5)
    model.set_env(env, force_reset=False)
    model._last_obs = env.reset()


def register_learning_rate_hook(model):
    model.policy.optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.param_groups[0].update(lr=1e-4))


def get_first_layer(model):
    return model.q_net.q_net[0]


CHANGES = {
    "nothing": lambda model: None,
    "gamma": create_setter("gamma", 0.1),
    "tau": create_setter("tau", 0.1),
    "batch_size": create_setter("batch_size", 5),
    "gradient_steps": create_setter("gradient_steps", 3),
    "max_grad_norm": create_setter("max_grad_norm", 1e-3),
    "target_update_interval": create_setter("target_update_interval", 1000),
    "learning_starts": create_setter("learning_starts", 70),
    "lr_schedule": create_setter("lr_schedule", LinearSchedule(0.05, 0, 1)),
    "cleared optimizer": lambda model: model.policy.optimizer.state.clear(),
    "reset layer": reset_last_layer,
    "replaced moments": replace_moments,
    "zeroed gradients": lambda model: model.policy.optimizer.zero_grad(),
    "manual step": take_manual_step,
    "new Adam": create_optimizer_setter(th.optim.Adam, betas=(0.5, 0.6)),
    "SGD": create_optimizer_setter(th.optim.SGD),
    "betas": lambda model: model.policy.optimizer.param_groups[0].update(betas=(0.1, 0.5), weight_decay=0.5),
    "maximize": lambda model: model.policy.optimizer.param_groups[0].update(maximize=True),
    "optimizer hook": register_learning_rate_hook,
    "frozen layer": lambda model: get_first_layer(model).requires_grad_(False),
    "gradient hook": lambda model: get_first_layer(model).weight.register_hook(lambda gradient: -gradient),
    "forward hook": lambda model: get_first_layer(model).register_forward_hook(
        lambda module, inputs, output: 3 * output
    ),
    "replaced forward": lambda model: setattr(model.q_net.q_net[1], "forward", th.sin),
    "activation": lambda model: model.q_net.q_net.__setitem__(1, nn.Tanh()),
    "activation's slope": lambda model: setattr(model.q_net.q_net[1], "negative_slope", 0.9),
    "pruning": lambda model: prune.l1_unstructured(model.q_net.q_net[-1], "bias", 2),
    "moved weights": lambda model: model.policy.load_from_vector(model.policy.parameters_to_vector() * 2),
    "device": lambda model: setattr(model, "device", model.device),
    "shared memory": lambda model: model.policy.share_memory(),
    "compiled policy": lambda model: setattr(model, "policy", th.compile(model.policy, backend="eager")),
}


def run_with_change(algorithm, device, change, between_calls=False):
    settings = {"learning_rate": 0.01, "learning_starts": 20, "target_update_interval": 16, "batch_size": 16, "seed": 0}
    policy_kwargs = {"net_arch": [12], "activation_fn": nn.LeakyReLU}
    settings |= {
        "replay_buffer_class": LatestTransitionsBuffer,
        "buffer_size": 200,
        "policy_kwargs": policy_kwargs,
        "device": device,
    }
    model, callback = (
        algorithm("MlpPolicy", ActionIndependentEnv(), **settings),
        ModifyAtStep(None if between_calls else 40, change),
    )
    initial_state_dict = model.policy.state_dict()
    if between_calls:
        change(model.learn(40))
    model.learn(88 - model.num_timesteps, None if between_calls else callback, reset_num_timesteps=False)
    parameters, optimizer = list(model.q_net.parameters()), model.policy.optimizer
    return {
        "weights": list(model.policy.parameters()),
        "gradients": [parameter.grad for parameter in parameters],
        "optimizer": optimizer.state_dict()["state"],
        "modes": [sorted(callback.modes), [module.training for module in model.policy.modules()]],
        "initial state_dict": initial_state_dict,
        "shared": [parameter.is_shared() for parameter in parameters],
        "actions": model.predict(OBSERVATIONS, deterministic=True)[0],
    }


@pytest.mark.parametrize("between_calls", [False, True])
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.subsample(3)
def test_modification_matches_dqn(every_learner, name, between_calls):
    actual, expected = (run_with_change(each, every_learner, CHANGES[name], between_calls) for each in (FastDQN, DQN))
    if name in ("moved weights", "shared memory"):  # torch itself replaces the parameters' storage
        del actual["initial state_dict"], expected["initial state_dict"]
    th.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-5, check_device=False)


def test_set_env_matches_dqn(every_learner):
    actual, expected = (
        run_with_change(algorithm, every_learner, swap_env, between_calls=True) for algorithm in (FastDQN, DQN)
    )
    th.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-5, check_device=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", "1e-2"),
        ("gamma", 0.5),
        ("n_steps", 4),
        ("train_freq", 2),
        ("double_q", True),
        ("batch_size", 9),
        ("prioritized_replay", True),
        ("advantage_learning", 0.5),
        ("exploration_final_eps", 0.7),
        ("exploration_rewards", 500),
        ("exploration_fraction", 0.9),
        ("beta1", 0.4),
    ],
)
@pytest.mark.subsample(2)
def test_option_set_before_training_matches_constructor_argument(every_learner, name, value):
    def train_model(callback=None, **kwargs):
        settings = {"learning_starts": 40, "target_update_interval": 12, "seed": 0, "device": every_learner}
        return get_parameter_vector(
            with_dqn_defaults(NesPAQL)("MlpPolicy", NoiseEnv(), **settings, **kwargs).learn(120, callback).policy
        )

    changed = train_model(ModifyAtStep(16, create_setter(name, value)))
    np.testing.assert_array_equal(changed, train_model(**{name: value}))
    assert (changed != train_model()).any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gamma", 1.5),
        ("batch_size", 0),
        ("buffer_size", 5),
        ("policy_kwargs", {"net_arch": [3]}),
        ("replay_buffer_class", ReplayBuffer),
        ("n_steps", 3),
        ("prioritized_replay", True),
    ],
)
def test_inapplicable_option_raises(name, value):
    model = FastDQN("MultiInputPolicy", BitFlippingEnv(3), replay_buffer_class=HerReplayBuffer, buffer_size=50)
    before = getattr(model, name)
    with pytest.raises(ValueError, match=name):
        setattr(model, name, value)
    assert getattr(model, name) == before


def test_network_outside_optimizer_raises():
    model = FastDQN("MlpPolicy", NoiseEnv()).learn(20)
    model.q_net = copy.deepcopy(model.q_net)
    with pytest.raises(ValueError, match="optimizer"):
        model.train(1)


@pytest.mark.parametrize("mid_step", [False, True])
def test_set_env_in_callback_applies_at_next_step(mid_step):
    def set_new_env(*_):
        if model.num_timesteps == 41:
            model.set_env(new_env)
        return True

    new_env = VecNormalize(make_vec_env(MaskedNoiseEnv))
    model = FastDQN("MlpPolicy", NoiseEnv(), train_freq=41, n_steps=3, seed=0)
    buffer = model.learn(82, set_new_env if mid_step else ModifyAtStep(41, set_new_env)).replay_buffer
    assert round(new_env.ret_rms.count) == 41 and buffer.discontinuities[40]
    assert buffer.masks[:82, 0].sum(1).tolist() == [3] * 41 + [2] * 41


def test_manual_rollouts_and_training_match_learn():
    def create_model():
        return NesPAQL("MlpPolicy", MaskedNoiseEnv(), learning_starts=0, target_update_interval=8, seed=0)

    manual_model = create_model()
    _, callback = manual_model._setup_learn(48)
    while manual_model.num_timesteps < 48:
        manual_model.collect_rollouts(manual_model.env, callback, manual_model.train_freq, manual_model.replay_buffer)
        manual_model.train(manual_model.gradient_steps, manual_model.batch_size)
    assert isinstance(manual_model.train_freq, TrainFreq) and manual_model.train_freq.unit is TrainFrequencyUnit.STEP
    np.testing.assert_array_equal(
        get_parameter_vector(manual_model.policy), get_parameter_vector(create_model().learn(48).policy)
    )


@pytest.mark.parametrize("reloaded", [False, True])
def test_exploration_schedule_continues_across_learn_calls(reloaded):
    def record_rate(*_):
        rates.append(model.exploration_rate)
        return model.num_timesteps != 40

    model, rates = FastDQN("MlpPolicy", NoiseEnv(), exploration_fraction=0.8, exploration_final_eps=0.2), []
    for steps in (100, 20, 400):
        model.learn(steps, record_rate, reset_num_timesteps=False)
        if reloaded:
            model.save(file := io.BytesIO())
            model = FastDQN.load(file, model.env)
    np.testing.assert_allclose(rates[1:], np.maximum(1 - np.arange(1, 460) / 100, 0.2))
    model.exploration_fraction = 1.0
    assert model.learn(460, reset_num_timesteps=False).learn(100).exploration_rate == pytest.approx(0.2)


def test_exploration_rewards_delays_decay():
    def record_rate(*_):
        rates.append(model.exploration_rate)
        return True

    env = ActionIndependentEnv()
    env.step = lambda action: (env.observation_space.sample(), float(len(rates) % 10 == 9), False, False, {})
    model, rates = FastDQN("MlpPolicy", env, exploration_rewards=4, exploration_final_eps=0.2), []
    model.learn(60, record_rate)
    np.testing.assert_allclose(rates[5::10], [1, 0.8, 0.6, 0.4, 0.2, 0.2])


def test_concurrent_first_predictions_keep_weights_bound(every_learner):
    other = DQN("MlpPolicy", NoiseEnv(), seed=1, buffer_size=10)
    model = FastDQN("MlpPolicy", NoiseEnv(), seed=2, device=every_learner)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            copied = copy.deepcopy(model)
            actions = list(pool.map(lambda obs, actor=copied: actor.predict(obs, deterministic=True)[0], OBSERVATIONS))
            np.testing.assert_array_equal(actions, model.predict(OBSERVATIONS, deterministic=True)[0])
            copied.policy.load_state_dict(other.policy.state_dict())
            np.testing.assert_array_equal(
                *(each.predict(OBSERVATIONS, deterministic=True)[0] for each in (copied, other))
            )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_unpickled_model_continues_identically(every_learner, algorithm):
    settings = {"learning_starts": 20, "target_update_interval": 12, "seed": 0, "device": every_learner}
    model = algorithm("MlpPolicy", MaskedNoiseEnv(), buffer_size=100, verbose=1, **settings).learn(60)
    with th.inference_mode():
        model.predict(OBSERVATIONS, deterministic=True, action_masks=np.ones((200, 3)))
    copied = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(
        *(get_parameter_vector(each.learn(40, reset_num_timesteps=False).policy) for each in (model, copied))
    )


class RewardDoublingBuffer(CompactReplayBuffer):
    def add(self, obs, next_obs, action, reward, done, infos):
        super().add(obs, next_obs, action, np.ones_like(reward), done, infos)

    def sample(self, batch_size, env=None):
        samples = super().sample(batch_size, env)
        return samples._replace(rewards=2 * samples.rewards)


def test_buffer_subclass_overrides_apply_with_masks():
    model = FastDQN("MlpPolicy", MaskedNoiseEnv(), replay_buffer_class=RewardDoublingBuffer, seed=0).learn(120)
    batch, buffer = sample_batch(model, 50), model.replay_buffer
    rows = [buffer.observations[:120, 0].tolist().index(obs) for obs in batch.observations.tolist()]
    assert set(batch.rewards) == {2}
    np.testing.assert_array_equal(batch.next_masks, buffer.next_masks[rows, 0])
    assert not batch.masks.all(1).any()
    with pytest.raises(ValueError, match="prioritized_replay"):
        model.prioritized_replay = True
    buffer.sample = lambda size, env: RewardDoublingBuffer.sample(buffer, size)._replace(actions=th.zeros(size, 1))
    with pytest.raises(ValueError, match="action masks"):
        model.train(1)


def test_learn_leaves_env_unmodified():
    env = VecFrameStack(make_vec_env(lambda: MaskedNoiseEnv(spaces.Box(0, 255, (6, 6, 1), np.uint8))), 2)
    env.reset(), env.step([1])
    names = [set(vars(layer)) for layer in (env, env.venv)]
    model = FastDQN("MlpPolicy", env, buffer_size=50).learn(8)
    model.predict(attach_masks(env).reset())
    assert [set(vars(layer)) for layer in (env, env.venv)] == names and env.stacked_obs.stacked_obs.flags.c_contiguous
    assert type(env.reset()) is np.ndarray


def test_masked_vec_normalize_saves_without_masks(tmp_path):
    env = attach_masks(VecNormalize(make_vec_env(MaskedNoiseEnv)))
    env.reset(), env.step([1]), env.save(tmp_path / "statistics.pkl")
    assert b"sb3_accelq" not in (tmp_path / "statistics.pkl").read_bytes()
    loaded = VecNormalize.load(tmp_path / "statistics.pkl", make_vec_env(MaskedNoiseEnv))
    np.testing.assert_array_equal(loaded.obs_rms.mean, env.obs_rms.mean)


def test_learner_repr_names_class_and_reason():
    assert repr(FastDQN("MlpPolicy", NoiseEnv(), device="cpu").learner) == "FusedLearner on cpu"
    sgd_model = FastDQN("MlpPolicy", NoiseEnv(), policy_kwargs={"optimizer_class": th.optim.SGD}, device="cpu")
    assert repr(sgd_model.learner) == "TorchLearner on cpu, because the optimizer is SGD"


def test_tensorboard_run_name_is_class_name(tmp_path):
    NesPAQL("MlpPolicy", NoiseEnv(), tensorboard_log=str(tmp_path)).learn(4)
    assert [run.name for run in tmp_path.iterdir()] == ["NesPAQL_1"]


@pytest.mark.parametrize("saved", [False, True])
def test_copy_continues_identically_after_weight_edit(every_learner, saved):
    model = NesPAQL("MlpPolicy", NoiseEnv(), learning_starts=20, seed=0, device=every_learner).learn(60)
    model.policy.load_state_dict(NesPAQL("MlpPolicy", NoiseEnv(), seed=1).policy.state_dict())
    if saved:
        model.save_checkpoint(file := io.BytesIO())
    copied = (
        NesPAQL.load(file, copy.deepcopy(model.env), every_learner, force_reset=False)
        if saved
        else copy.deepcopy(model)
    )
    np.testing.assert_array_equal(
        *(get_parameter_vector(each.learn(40, reset_num_timesteps=False).policy) for each in (model, copied))
    )
