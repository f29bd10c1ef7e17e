"""Values of tokens: the heads and the mathematics of token-level PPO and of ILQL.

A step is a masked token. Tokens between two of them, such as a tool's reply, belong to the environment:
they are neither discounted nor learned from.
"""

import torch
from torch import Tensor, nn

from rl_objectives.functional import clipped_value_loss, expectile_loss, gae, td_target
from rl_objectives.losses import LossOutput

from .log_probs import widened
from .losses import normalized
from .masks import last_token, spread


class ValueHead(nn.Module):
    """Hidden states `[..., width]` to values `[...]`, all 0 at first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(()))

    def forward(self, hidden: Tensor) -> Tensor:
        # Adam moves every weight equally far, so without the scale wider models would need lower rates.
        return (widened(hidden) * self.weight).sum(-1) / len(self.weight) ** 0.5 + self.bias


class ActionValueHead(nn.Module):
    """Q(state, token) = a value of the state + the token's output embedding times `direction(state)`.

    `embeddings` is the weight of the model's output layer. This needs no weights per token, and a multiple of
    it can be added into that layer. Call it with hidden states and the embeddings of the tokens taken in
    them.
    """

    scale: Tensor

    def __init__(self, embeddings: Tensor) -> None:
        super().__init__()
        width = embeddings.shape[1]
        self.state = ValueHead(width)
        self.mixing = nn.Parameter(0.01 * torch.randn(width, width))
        self.register_buffer("scale", width**-1.5 / embeddings.detach().float().std().cpu())

    @property
    def matrix(self) -> Tensor:
        """`[width, width]`: what turns a hidden state into its direction."""
        return self.mixing * self.scale

    def direction(self, hidden: Tensor) -> Tensor:
        """For `hidden` states, the vectors whose product with a token's embedding is its share of Q."""
        return widened(hidden) @ self.matrix.T

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        """`embedded` is the output embedding of the token taken in each state."""
        return self.state(hidden) + (self.direction(hidden) * embedded).sum(-1)


def next_values(values: Tensor, mask: Tensor) -> Tensor:
    """At each masked token the value at the next one of its sequence, and 0 at the last."""
    return torch.where(last_token(mask), 0.0, spread(values[mask].roll(-1), mask))


def token_gae(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float = 1.0, lmbda: float = 0.95
) -> tuple[Tensor, Tensor]:
    """The advantage and the value target of each token in `mask`, and 0 elsewhere.

    `rewards` and `values` are `[sequence, token]`. `gamma` discounts each masked token, and `lmbda` is GAE's.
    """
    steps = torch.arange(mask.shape[-1], device=mask.device) < mask.sum(-1, keepdim=True)
    reward, value, ends = spread(rewards[mask], steps), spread(values[mask], steps), last_token(steps)
    advantage, target = gae(reward, value, next_values(value, steps), ends, ends, gamma, lmbda, mask=steps)
    return spread(advantage[steps], mask), spread(target[steps], mask)


def value_loss(
    values: Tensor,
    old_values: Tensor,
    targets: Tensor,
    mask: Tensor,
    *,
    clip: float = 0.2,
    normalizer: Tensor | float | None = None,
) -> LossOutput:
    """PPO's squared error of `values` against `targets`, over the tokens in `mask`.

    A value gains nothing by moving further than `clip` from `old_values`. `normalizer` is by default the
    number of masked tokens.
    """
    errors = clipped_value_loss(values[mask], old_values[mask], targets[mask], clip=clip)
    loss = normalized(errors.sum(), len(errors) if normalizer is None else normalizer)
    return LossOutput(loss, {"value_loss": loss.detach()})


def ilql_loss(
    q: Tensor,
    target_q: Tensor,
    q_log_probs: Tensor,
    values: Tensor,
    rewards: Tensor,
    mask: Tensor,
    *,
    gamma: float = 1.0,
    expectile: float = 0.7,
    cql_coef: float = 0.1,
    normalizer: Tensor | float | None = None,
) -> LossOutput:
    """The loss of implicit language Q-learning (Snell et al., 2023), with its three terms as metrics.

    `q`, `target_q` and `q_log_probs` (the log-softmax of Q over the vocabulary) are those of the tokens in
    the data, `[head, sequence, token]`. `values`, `rewards` and `mask` are `[sequence, token]`. `gamma`
    discounts each token, `expectile` is that of Q which the values fit, and `cql_coef` weights the penalty on
    other tokens. `normalizer` is by default the number of masked tokens.
    """
    backup = td_target(rewards, next_values(values.detach(), mask), last_token(mask), gamma=gamma)
    terms = {
        "q_loss": (q[:, mask] - backup[mask]).square().sum(0),
        "value_loss": expectile_loss(values[mask], target_q.detach().amin(0)[mask], expectile=expectile),
        "cql_loss": -q_log_probs[:, mask].sum(0),
    }
    tokens = mask.count_nonzero() if normalizer is None else normalizer
    means = {name: normalized(term.sum(), tokens) for name, term in terms.items()}
    loss = means["q_loss"] + means["value_loss"] + cql_coef * means["cql_loss"]
    return LossOutput(loss, {name: mean.detach() for name, mean in means.items()})
