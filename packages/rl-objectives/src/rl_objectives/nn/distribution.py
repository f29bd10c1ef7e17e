"""What all action distributions share."""

from typing import Any

from torch import Tensor

Shape = tuple[int, ...]


class Distribution:
    """An action distribution with the methods of torch's, without its validation and broadcasting.

    `log_prob` and `entropy` have the batch's shape: the action's own dimension is already summed.
    """

    @property
    def mode(self) -> Any:
        """The action to take when not exploring."""
        raise NotImplementedError

    def sample(self, shape: Shape = ()) -> Any:
        """Draws actions without gradient; `shape` adds leading dimensions."""
        raise NotImplementedError

    def rsample(self, shape: Shape = ()) -> Any:
        """Draws actions that gradients flow through."""
        raise TypeError(f"{type(self).__name__} has no differentiable sample. Use GumbelSoftmax.")

    def log_prob(self, action: Any) -> Tensor:
        """The log-probability, or log-density, of `action`."""
        raise NotImplementedError

    def entropy(self) -> Tensor:
        """The entropy in nats."""
        raise NotImplementedError

    def masked(self, mask: Any) -> "Distribution":
        """This distribution over only the actions where `mask` is true."""
        raise ValueError(f"Found an action mask, but {type(self).__name__} has no discrete choices to mask.")


def require_action_shape(action: Tensor, shape: Shape) -> None:
    """Raises unless `action` has `shape`, after any leading sample dimensions."""
    if action.shape[max(action.ndim - len(shape), 0) :] != shape:
        raise ValueError(f"action has shape {list(action.shape)}, but the distribution's is {list(shape)}.")
