"""The learner's end of the weight channel."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .protocol import Policy, Weights
from .wire import Packed, decode, encode


class WeightChannel:
    """Numbered snapshots of a policy. A worker gets the latest with its next request.

    With `shared`, the worker acts with this very policy, and only the number is passed on.
    """

    def __init__(self, policy: Policy | None, *, shared: bool) -> None:
        self.policy, self.shared = policy, shared or policy is None
        self.publish(0)

    def publish(self, version: int) -> None:
        # One assignment of an immutable value, so that a collecting thread never sees half an update.
        self.latest = Weights(version, None if self.shared else self._snapshot())

    def _snapshot(self) -> bytes:
        if isinstance(self.policy, nn.Module):
            return encode(self.policy.state_dict())
        # A function has no state dict. Sending all of it brings along the networks that it closes over.
        return encode(Packed(self.policy))

    def state_dict(self) -> dict[str, Any]:
        """The published weights are saved too: the learner's may have moved on since."""
        version, data = self.latest
        state = dict(decode(data)) if data and isinstance(self.policy, nn.Module) else None
        return {"version": version, "policy": state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["policy"] is None or self.shared:
            self.publish(saved["version"])
        else:
            self.latest = Weights(saved["version"], encode(dict(saved["policy"])))
