"""TorchRL's PPO and SAC in eager mode, on Gymnasium's vector env, which is faster than its SerialEnv."""

import gymnasium
import torch
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import modules, objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper, RewardSum, TransformedEnv
from torchrl.objectives.value import GAE

from . import TAU, Watch, Workload


def train(work: Workload, seed: int) -> dict[str, float] | None:
    if work.algorithm == "dqn" or work.pixels:
        return None
    torch.manual_seed(seed)
    same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    many = work.num_envs > 1
    simulator = (
        gymnasium.make_vec(work.env, work.num_envs, "sync", same_step) if many else gymnasium.make(work.env)
    )
    env = TransformedEnv(GymWrapper(simulator, categorical_action_encoding=True), RewardSum())
    env.set_seed(seed)
    space = simulator.single_action_space if many else simulator.action_space
    actor, learn = (_ppo if work.algorithm == "ppo" else _sac)(
        work, env.observation_spec["observation"], space
    )
    batch = work.rollout_size
    collector = Collector(env, actor, frames_per_batch=batch, total_frames=work.rollouts * batch)
    watch, updates = Watch(), 0
    for rollout in collector:
        ended = rollout["next", "done"].transpose(0, -2)
        watch.returns += rollout["next", "episode_reward"].transpose(0, -2)[ended].tolist()
        if watch.reached(work.solve):
            break
        updates += learn(rollout)
    result = watch.result(updates)
    collector.shutdown()
    return result


class _Float(nn.Module):
    def forward(self, *inputs):
        return torch.cat([each.float() for each in inputs], -1)


def _network(inputs, outputs, width, activation, *after):
    return nn.Sequential(
        _Float(), modules.MLP(inputs, outputs, num_cells=[width] * 2, activation_class=activation), *after
    )


def _actor(network, keys, distribution, **options):
    module = TensorDictModule(network, ["observation"], keys)
    return modules.ProbabilisticActor(
        module, keys, distribution_class=distribution, return_log_prob=True, **options
    )


def _ppo(work, observation, space):
    features = observation.shape[-1]
    if isinstance(space, gymnasium.spaces.Discrete):
        actor = _actor(
            _network(features, int(space.n), 64, nn.Tanh), ["logits"], torch.distributions.Categorical
        )
    else:
        network = _network(
            features, space.shape[0], 64, nn.Tanh, AddStateIndependentNormalScale(space.shape[0])
        )
        actor = _actor(network, ["loc", "scale"], modules.IndependentNormal)
    critic = modules.ValueOperator(_network(features, 1, 64, nn.Tanh), ["observation"])
    advantage = GAE(gamma=work.gamma, lmbda=work.gae_lambda, value_network=critic)
    options = {
        "entropy_bonus": False,
        "critic_coeff": 0.5,
        "loss_critic_type": "l2",
        "normalize_advantage": True,
    }
    loss = objectives.ClipPPOLoss(actor, critic, **options)
    optimizer = torch.optim.Adam(loss.parameters(), work.lr, eps=1e-5, fused=True)

    def learn(rollout):
        with torch.no_grad():
            rows = advantage(rollout).reshape(-1)
        parts = [
            part for _ in range(work.epochs) for part in torch.randperm(len(rows)).split(work.batch_size)
        ]
        for part in parts:
            terms = loss(rows[part])
            (terms["loss_objective"] + terms["loss_critic"]).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        return len(parts)

    return actor, learn


class _Critic(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.network = modules.MLP(inputs, 1, num_cells=[width] * 2, activation_class=nn.ReLU)

    def forward(self, observation, action):
        return self.network(observation, action)


def _sac(work, observation, space):
    features, actions = observation.shape[-1], space.shape[0]
    network = _network(features, 2 * actions, work.width, nn.ReLU, NormalParamExtractor())
    bounds = {"low": float(space.low[0]), "high": float(space.high[0])}
    actor = _actor(network, ["loc", "scale"], modules.TanhNormal, distribution_kwargs=bounds)
    critic = modules.ValueOperator(_Critic(features + actions, work.width), ["observation", "action"])
    loss = objectives.SACLoss(actor, critic, loss_function="l2", target_entropy=-actions)
    loss.make_value_estimator(gamma=work.gamma)
    targets, optimizer = (
        objectives.SoftUpdate(loss, tau=TAU),
        torch.optim.Adam(loss.parameters(), work.lr, fused=True),
    )
    buffer = ReplayBuffer(storage=LazyTensorStorage(work.steps), batch_size=work.batch_size)

    def learn(rollout):
        buffer.extend(rollout)
        if len(buffer) <= work.warmup_steps:
            return 0
        terms = loss(buffer.sample())
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()
        return 1

    return actor, learn
