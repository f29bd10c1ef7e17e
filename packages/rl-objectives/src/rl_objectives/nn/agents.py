"""Networks for a group of agents, and mixers of their values. Agents are the dimension after the batch's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .mlp import MLP


def _require_agents(x: Tensor, agents: int, dim: int) -> None:
    if x.ndim < -dim or x.shape[dim] != agents:
        raise ValueError(f"Found shape {list(x.shape)}, but dimension {dim} must hold the {agents} agents.")


class AgentNetwork(nn.Module):
    """Any network for each agent: `[*batch, agents, *input]` to `[*batch, agents, out]`.

    `networks` is one module whose weights all share, or a list with one for each agent. With `centralized`,
    each reads all agents' inputs, joined along the first of the `input_dims`: features, or channels.
    """

    def __init__(
        self,
        networks: nn.Module | Sequence[nn.Module],
        agents: int,
        *,
        centralized: bool = False,
        input_dims: int = 1,
    ) -> None:
        super().__init__()
        self.shared = not isinstance(networks, Sequence | nn.ModuleList)
        self.networks = nn.ModuleList([networks] if self.shared else networks)  # type: ignore[arg-type,list-item]
        if agents < 1 or not (self.shared or len(self.networks) == agents):
            raise ValueError(f"Found {len(self.networks)} networks for {agents} agents.")
        self.agents, self.centralized, self._dim = agents, centralized, -input_dims - 1

    def forward(self, x: Tensor) -> Tensor:
        dim = self._dim
        _require_agents(x, self.agents, dim)
        if self.centralized:
            x = x.flatten(dim, dim + 1).unsqueeze(dim)
        if self.shared:
            output = self.networks[0](x)
            return output.expand(*output.shape[:-2], self.agents, -1)
        inputs = x.unbind(dim) * (self.agents if self.centralized else 1)
        return torch.stack([network(own) for network, own in zip(self.networks, inputs, strict=True)], -2)


class AgentMLP(nn.Module):
    """An `MLP` for each of `agents` agents: `[*batch, agents, in_features]` to `[*batch, agents, out]`.

    With `shared`, all agents have the same weights. Separate weights cost one batched product a layer. With
    `centralized`, each network reads the inputs of all agents. `hidden`, `out_features`, `activation` and
    other options are those of `MLP`.
    """

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int],
        out_features: int | None = None,
        activation: str | Callable[[], nn.Module] = "relu",
        *,
        agents: int,
        shared: bool = True,
        centralized: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.agents, self.shared, self.centralized = agents, shared, centralized
        width = in_features * (agents if centralized else 1)
        self.mlp = MLP(
            width, hidden, out_features, activation, ensemble=None if shared else agents, **options
        )
        self.out_features = self.mlp.out_features

    def forward(self, x: Tensor, *more: Tensor) -> Tensor:
        """Several inputs, such as observations and actions, are joined for each agent."""
        if more:
            x = torch.cat((x, *more), -1)
        _require_agents(x, self.agents, -2)
        shape = (*x.shape[:-1], self.out_features)
        if self.centralized:
            x = x.flatten(-2).unsqueeze(-2)
        if self.shared:
            return self.mlp(x).expand(shape)
        rows = x.reshape(-1, *x.shape[-2:]).transpose(0, 1).expand(self.agents, -1, -1)
        return self.mlp.layers(rows).transpose(0, 1).reshape(shape)


class VDNMixer(nn.Module):
    """The team's value is the sum of its agents' `[*batch, agents]` (Sunehag et al., 2018)."""

    def forward(self, values: Tensor, state: Tensor | None = None) -> Tensor:
        return values.sum(-1)


class QMixer(nn.Module):
    """The team's value rises with each agent's, in a way that depends on the state (Rashid et al., 2018).

    It is a network of one hidden layer of `width`, whose weights are computed from `[*batch, state_features]`
    by networks with the layers `hidden`.

    Call it with values `[*batch, agents]` and the state. It returns `[*batch]`.
    """

    def __init__(self, state_features: int, agents: int, width: int = 32, hidden: Sequence[int] = ()) -> None:
        super().__init__()
        self.agents = agents
        self.first_weight = MLP(state_features, hidden, agents * width)
        self.first_bias = MLP(state_features, (), width)
        self.last_weight = MLP(state_features, hidden, width)
        self.last_bias = MLP(state_features, [width], 1)

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        _require_agents(values, self.agents, -1)
        if state.shape[:-1] != values.shape[:-1]:
            raise ValueError(
                f"Found values {list(values.shape)} and state {list(state.shape)}, "
                "but a mixer takes [*batch, agents] and [*batch, features]."
            )
        weight = self.first_weight(state).abs().unflatten(-1, (self.agents, -1))
        hidden = F.elu((values.unsqueeze(-1) * weight).sum(-2) + self.first_bias(state))
        return (hidden * self.last_weight(state).abs()).sum(-1) + self.last_bias(state).squeeze(-1)
