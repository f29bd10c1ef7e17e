"""From the values of Gymnasium's spaces to columns and back, for envs and datasets alike."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from rl_specs import Bounded, Categorical, Composite

from ..border import Border
from ..columns import Columns, leaves, lookup
from ..specs import EnvSpecs
from .mask_places import MaskKey, MaskPlace, Methods
from .observations import SEQUENCE_LIMIT, encoding, unchanged
from .spaces import Converter, decoder, modern, parts_of, spec_of


class Conversion:
    """What the adapters do to the values of an env with `observation_space` and `action_space`.

    `info` is that of a first state, which shows whether it holds an action mask. `mask_key` names the mask if
    its name is unusual, or is False to ignore it. A `Sequence` space is padded to `sequence_limit` items.
    Batches are in Gymnasium's vector format: dicts and tuples of arrays with a row for each state.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        info: Mapping | None = None,
        *,
        mask_key: MaskKey = None,
        sequence_limit: int = SEQUENCE_LIMIT,
    ) -> None:
        self._read = StateReader(
            observation_space, action_space, info or {}, mask_key=mask_key, sequence_limit=sequence_limit
        )
        self.specs = self._read.specs
        """Those of an env with these spaces."""
        self._states = Border(self.specs.state, "The data holds")
        self._actions = Border(Composite(action=self.specs.action), "The data holds")

    def states(self, observations: Any, infos: Mapping | None = None) -> Columns:
        """A batch of states as new NumPy columns: `observation`, and `action_mask` if there is one."""
        state = self._read.batch(observations, infos or {})
        return self._states.batch(state, _length(state["observation"]))

    def actions(self, actions: Any) -> Any:
        """A batch of the env's actions as new NumPy columns."""
        space = self._read.action_space
        values = encoding(space, "action", batched=True).encode(actions)
        if self._read.combined:
            parts = Border(Composite(action=spec_of(space)), "The data holds").batch(
                {"action": values}, len(values)
            )
            values = np.ravel_multi_index(parts["action"].reshape(len(values), -1).T, space.nvec.ravel())
        elif self.specs.action != (declared := spec_of(space)):
            # The bounds of float64 actions were rounded inward, and so is an action that lies on one.
            values = Border(Composite(action=declared), "The data holds").batch(
                {"action": values}, _length(values)
            )["action"]
            for path, leaf in leaves(self.specs.action):
                if isinstance(leaf, Bounded):
                    column, wide = lookup(values, path), lookup(declared, path)
                    np.copyto(column, leaf.low.numpy(), where=column == wide.low.numpy())
                    np.copyto(column, leaf.high.numpy(), where=column == wide.high.numpy())
            return values
        return self._actions.batch({"action": values}, _length(values))["action"]

    def env_actions(self, actions: Any) -> Any:
        """The inverse of `actions`."""
        return self._read.decoder(batched=True)(actions)

    def env_observations(self, states: Columns) -> Any:
        """The inverse of `states`, for spaces of numbers and text."""
        value = states["observation"]
        if self._read.unwrapped:
            value = {"observation": value}
        if self._read.lifted:
            shape = self._read.observation_space["action_mask"].shape  # type: ignore[index]
            value = {**value, "action_mask": states["action_mask"].reshape(-1, *shape)}
        return decoder(self._read.observation_space, batched=True)(value)


def split_options(options: dict[str, Any]) -> dict[str, Any]:
    """Takes those of a `Conversion` out of `options`."""
    return {name: options.pop(name) for name in ("mask_key", "sequence_limit") if name in options}


def _length(values: Any) -> int:
    first = next(leaves(values))[1]
    return len(first) if isinstance(first, Sequence) or np.ndim(first) else 1


class StateReader:
    """Builds a state from an observation and an info dict. The result still has to pass a `Border`."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        info: Mapping,
        methods: Methods = lambda name: None,
        *,
        mask_key: MaskKey = None,
        sequence_limit: int = SEQUENCE_LIMIT,
        lift: bool = True,
    ) -> None:
        if sequence_limit < 1:
            raise ValueError(f"sequence_limit must be at least 1, but is {sequence_limit}.")
        self.observation_space = space = modern(observation_space)
        self.action_space: Any = modern(action_space)
        self.mask = MaskPlace(space, self.action_space, info, methods, mask_key)
        form, parts = self.mask.form, parts_of(space) or {}
        # Any other mask stays in the observation too, which stored policies read with it.
        usual = isinstance(self.action_space, spaces.Discrete | spaces.MultiDiscrete)
        inside = (self.mask.source, self.mask.path) == ("observation", ("action_mask",))
        self.lifted = lift and usual and inside and len(parts) > 1
        if self.lifted:
            space = spaces.Dict([(key, part) for key, part in parts.items() if key != "action_mask"])
        self.unwrapped = self.lifted and set(parts) == {"observation", "action_mask"}
        options: Any = {"limit": sequence_limit, "ignored": ["action_mask"] * self.lifted}
        spec, self._encode = encoding(space, **options)
        self.changes_nothing = self._encode is unchanged
        self._encode_batch = encoding(space, batched=True, **options).encode
        state = {"observation": spec["observation"] if self.unwrapped else spec}
        self.combined = form is not None and form.combined
        action = spec_of(self.action_space, action=True)
        if self.combined:
            action = Categorical(math.prod(counts := cast(Any, self.action_space).nvec.ravel().tolist()))
            warnings.warn(
                "The action mask is over combinations, so a policy's action is the number of one. "
                f"The env gets its parts, as numpy.unravel_index(action, {counts}) gives them.",
                stacklevel=1,
            )
        self.specs = EnvSpecs(Composite(state | ({"action_mask": form.spec} if form else {})), action)

    def __call__(self, observation: Any, info: Mapping, *, ask: bool = True) -> Columns:
        state = self._state(self._encode(observation), info)
        if self.mask.form is not None:
            state["action_mask"] = self.mask.read(observation, info, ask=ask)
        return state

    def batch(self, observation: Any, info: Mapping) -> Columns:
        state = self._state(self._encode_batch(observation), info)
        if self.mask.form is not None:
            state["action_mask"] = self.mask.read_batch(observation, info, _length(state["observation"]))
        return state

    def _state(self, observation: Any, info: Mapping) -> Columns:
        if info and not self.mask.watched.isdisjoint(info):
            self.mask.refuse_late(info)
        return {"observation": observation["observation"] if self.unwrapped else observation}

    def decoder(self, *, batched: bool = False) -> Converter:
        """From an action in columns to one of the env's space."""
        space: Any = self.action_space
        decode = decoder(space, batched=batched, action=True)
        if not self.combined:
            return decode
        counts = space.nvec.ravel()
        return lambda number: decode(
            np.stack(np.unravel_index(number, counts), -1).reshape(*np.shape(number), *space.shape)
        )
