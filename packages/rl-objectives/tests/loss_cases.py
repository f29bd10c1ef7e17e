"""Every loss on small float64 networks, with batch = time = action size so that no broadcast can hide."""

import torch
from tensordict import TensorDict
from torch import nn

from rl_objectives import losses
from rl_objectives.nn import MLP, Categorical, Composite, Delta, GumbelSoftmax, QHead, TanhNormal

N, GAMMA, ALPHA = 3, 0.9, 0.3


def noise_for(loc):
    """Noise that depends only on the step, so that a step draws the same wherever it stands in a batch."""
    return (37 * loc.detach()).sin()


class RepeatableTanhNormal(TanhNormal):
    def _noise(self, shape):
        return torch.stack([noise_for(self.loc + i) for i in range(*shape)]) if shape else noise_for(self.loc)


class Actor(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.kind, self.net = kind, MLP(N, [4], 3 * N, "tanh", **options)

    def forward(self, observation):
        loc, log_scale, logits = self.net(observation).chunk(3, -1)
        if self.kind == "discrete":
            return Categorical(logits)
        if self.kind == "tensor":
            return loc.tanh()
        if self.kind == "squashed":
            return RepeatableTanhNormal(loc, log_scale.exp())
        real = (
            Delta(loc.tanh()) if self.kind == "hybrid-delta" else RepeatableTanhNormal(loc, log_scale.exp())
        )
        return Composite({"real": real, "choice": GumbelSoftmax(logits)}, {"choice": 0.5})


class HybridCritic(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.net = MLP(3 * N, [4], 1, "tanh", ensemble=N, **options)

    def forward(self, observation, action):
        return self.net(observation, action["real"], action["choice"])


def state_critic():
    return MLP(N, [4], 1, "tanh")


def action_critic(outputs=1, ensemble=N, **options):
    return MLP(2 * N, [4], outputs, "tanh", ensemble=ensemble, **options)


ON = {"entropy_coef": 0.1, "value_coef": 0.7}
OFF = {"gamma": GAMMA}
SOFT = {**OFF, "alpha": ALPHA}
IMPLICIT = {**OFF, "expectile": 0.8, "beta": 2.0, "max_weight": 1.5}
# Name: the loss's class, a function that makes its networks, its options, and the kind of action.
CASES = {
    "reinforce": (losses.ReinforceLoss, lambda: [Actor("discrete")], ON, "discrete"),
    "reinforce-baseline": (losses.ReinforceLoss, lambda: [Actor("squashed"), state_critic()], ON, "real"),
    "a2c": (losses.A2CLoss, lambda: [Actor("discrete"), state_critic()], ON, "discrete"),
    "ppo": (
        losses.PPOLoss,
        lambda: [Actor("discrete"), state_critic()],
        {**ON, "value_clip": 0.3},
        "discrete",
    ),
    "ppo-kl": (
        losses.PPOLoss,
        lambda: [Actor("hybrid"), state_critic()],
        {**ON, "kl_target": 0.01, "kl_coef": 0.5, "normalize_advantage": False},
        "hybrid",
    ),
    "impala": (
        losses.ImpalaLoss,
        lambda: [Actor("discrete"), state_critic()],
        {**ON, "gamma": GAMMA},
        "discrete",
    ),
    "dqn": (losses.DQNLoss, lambda: [QHead(N, N)], {**OFF, "double": False, "error": "squared"}, "discrete"),
    "double-dqn": (losses.DQNLoss, lambda: [QHead(N, N, dueling=True)], OFF, "discrete"),
    "c51": (losses.C51Loss, lambda: [QHead(N, N, atoms=N)], {**OFF, "v_min": -2, "v_max": 2}, "discrete"),
    "qr-dqn": (losses.QRDQNLoss, lambda: [QHead(N, N, atoms=N)], OFF, "discrete"),
    "ddpg": (losses.DDPGLoss, lambda: [Actor("tensor"), action_critic(ensemble=None)], OFF, "real"),
    "td3": (losses.TD3Loss, lambda: [Actor("tensor"), action_critic()], {**OFF, "target_noise": 0.6}, "real"),
    "td3-hybrid": (losses.TD3Loss, lambda: [Actor("hybrid-delta"), HybridCritic()], OFF, "hybrid"),
    "sac": (
        losses.SACLoss,
        lambda: [Actor("squashed"), [action_critic(ensemble=None) for _ in "ab"]],
        SOFT,
        "real",
    ),
    "sac-hybrid": (losses.SACLoss, lambda: [Actor("hybrid"), HybridCritic()], SOFT, "hybrid"),
    "discrete-sac": (
        losses.DiscreteSACLoss,
        lambda: [Actor("discrete"), MLP(N, [4], N, ensemble=N)],
        SOFT,
        "discrete",
    ),
    "redq": (losses.REDQLoss, lambda: [Actor("squashed"), action_critic()], SOFT, "real"),
    "tqc": (losses.TQCLoss, lambda: [Actor("squashed"), action_critic(N)], {**SOFT, "dropped": 1}, "real"),
    "crossq": (
        losses.CrossQLoss,
        lambda: [Actor("squashed", norm="batch"), action_critic(norm="batch")],
        SOFT,
        "real",
    ),
    "crossq-hybrid": (
        losses.CrossQLoss,
        lambda: [Actor("hybrid"), HybridCritic(norm="batch")],
        SOFT,
        "hybrid",
    ),
    "rnd": (losses.RNDLoss, lambda: [MLP(N, [4], N), MLP(N, [4], N)], {}, "real"),
    "bc": (losses.BCLoss, lambda: [Actor("hybrid-delta")], {}, "hybrid"),
    "online-dt": (losses.OnlineDTLoss, lambda: [Actor("hybrid")], {"alpha": ALPHA}, "hybrid"),
    "gail": (losses.GAILLoss, lambda: [action_critic(ensemble=None)], {"gradient_penalty": 2.0}, "real"),
    "bandit": (losses.BanditLoss, lambda: [QHead(N, N)], {}, "discrete"),
    "td3-bc": (
        losses.TD3BCLoss,
        lambda: [Actor("tensor"), action_critic()],
        {**OFF, "target_noise": 0},
        "real",
    ),
    "iql": (losses.IQLLoss, lambda: [Actor("squashed"), action_critic(), state_critic()], IMPLICIT, "real"),
    "discrete-iql": (
        losses.DiscreteIQLLoss,
        lambda: [Actor("discrete"), MLP(N, [4], N, ensemble=N), state_critic()],
        IMPLICIT,
        "discrete",
    ),
    "cql": (
        losses.CQLLoss,
        lambda: [Actor("squashed"), action_critic()],
        {**SOFT, "samples": N, "penalty_weight": 2.0, "target_gap": 0.5, "max_backup": True},
        "real",
    ),
    "discrete-cql": (
        losses.DiscreteCQLLoss,
        lambda: [QHead(N, N)],
        {**OFF, "penalty_weight": 2.0},
        "discrete",
    ),
    "fqe": (losses.FQELoss, lambda: [Actor("tensor"), action_critic()], OFF, "real"),
}


def make_batch(action, shape=(N, N)):
    def normal(*size):
        return torch.randn(*shape, *size, dtype=torch.float64)

    choice, next_choice = torch.randint(N, (2, *shape))
    one_hot, next_one_hot = (nn.functional.one_hot(c, N) for c in (choice, next_choice))
    legal, next_legal = (normal(N) > 0) | one_hot.bool(), (normal(N) > 0) | next_one_hot.bool()
    step = torch.arange(choice.numel()).view(shape)
    following = {
        "observation": normal(N),
        "reward": normal(),
        "terminated": step % 4 == 1,
        "truncated": step % 5 == 3,
    }
    batch = TensorDict({"observation": normal(N), "next": following}, shape)
    batch.update({key: normal() for key in ("advantage", "value_target", "value")})
    batch.update(
        {"log_prob": normal() * 0.4 - (3 if action == "hybrid" else 0.7), "weight": normal().sigmoid()}
    )
    if action == "real":
        return batch.set("action", normal(N).tanh())
    if action == "hybrid":
        choice = {"real": normal(N).tanh(), "choice": one_hot.double()}
        legal, next_legal = {"choice": legal}, {"choice": next_legal}
    return batch.update({"action": choice, "action_mask": legal, ("next", "action_mask"): next_legal})


def make_case(name, **options):
    """A loss whose targets differ from its online networks, and a batch for it."""
    torch.manual_seed(0)
    loss_class, networks, defaults, action = CASES[name]
    loss = loss_class(*networks(), **{**defaults, **options}).double()
    for parameter in loss.parameters():
        if parameter.ndim:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    batch = make_batch(action)
    if name == "gail":
        batch["expert"] = make_batch(action).select("observation", "action")
    return loss, batch


def gradients(loss, value):
    trained = [parameter for parameter in loss.parameters() if parameter.requires_grad]
    return torch.autograd.grad(value, trained, allow_unused=True, materialize_grads=True)


def evaluate(loss, batch, call=None):
    """The output and all gradients, from one fixed seed."""
    torch.manual_seed(1)
    output = (loss if call is None else call)(batch)
    return output, gradients(loss, output.loss.sum())
