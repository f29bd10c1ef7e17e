"""Stable-Baselines3's networks in ours."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from rl_objectives.nn import Target
from rl_specs import Binary

from ..errors import RunError
from ..networks.kinds import channels_last, extent
from ..networks.leaves import Path, leaves
from ..networks.parts import Image
from .saved_model import SavedModel

Layer = tuple[Tensor, Tensor]
"""A weight `[out, in]` and a bias."""

_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
_NATURE = {"images": "conv", "channels": (32, 64, 64), "kernels": (8, 4, 3), "strides": (4, 2, 1)}


def _layers(model: SavedModel, *prefixes: str) -> list[Layer]:
    """The layers under each of `prefixes` in turn."""
    weights = model.weights
    names = [
        name for prefix in prefixes for name in weights if re.fullmatch(rf"{prefix}(\.\d+)?\.weight", name)
    ]
    return [(weights[name], weights[name.removesuffix("weight") + "bias"]) for name in names]


def _actor(model: SavedModel) -> list[Layer]:
    return _layers(
        model, "mlp_extractor.policy_net", "action_net", "q_net.q_net", "actor.latent_pi", "actor.mu"
    )


def _critics(model: SavedModel) -> list[list[Layer]]:
    found = [_layers(model, "mlp_extractor.value_net", "value_net")]
    found += [_layers(model, f"critic.qf{number}") for number in range(model.options.get("n_critics", 2))]
    return [layers for layers in found if layers]


def _extractor(model: SavedModel, path: Path) -> list[Layer]:
    """The actor's convolutions and dense layer for an entry, if it has any."""
    own = f"extractors.{re.escape(path[0])}." if path else ""
    for owner in (
        "pi_features_extractor.",
        "q_net.features_extractor.",
        "actor.features_extractor.",
        "features_extractor.",
    ):
        if layers := _layers(model, f"{owner}{own}cnn", f"{owner}{own}linear"):
            return layers
    return []


def _is_picture(leaf: Any) -> bool:
    """What Stable-Baselines3 divides by 255, and turns to have its channels first."""
    return leaf.ndim == 3 and leaf.dtype == torch.uint8 and extent(leaf) == (0, 255)


def network_settings(model: SavedModel) -> dict[str, Any]:
    """The settings that give our networks room for the model's."""
    extractor = str(model.options.get("features_extractor_class", _EXTRACTORS[0]))
    if not re.search(rf"^\w+$|stable_baselines3\..*({'|'.join(_EXTRACTORS)})", extractor):
        raise RunError(f"{model.path} has a features extractor of its own, {extractor}, which is not read.")
    for name, usual in {
        "squash_output": False,
        "use_expln": False,
        "normalize_images": True,
        "clip_mean": 2,
    }.items():
        if model.options.get(name, usual) != usual:
            raise RunError(f"{model.path} has {name}={model.options[name]}, which our networks cannot copy.")
    if not (actor := _actor(model)):
        raise RunError(f"{model.path} holds no weights of an actor.")
    alike = [layers[:-1] for layers in (actor, *_critics(model)) if len(layers) == len(actor)]
    settings: dict[str, Any] = {
        "hidden": [max(len(bias) for _, bias in row) for row in zip(*alike, strict=True)]
    }
    if model.algorithm in ("sac", "td3"):
        settings["critics"] = model.options.get("n_critics", 2)
    # An Atari game's preset would add preprocessing that the model may not have had.
    stacked = str(model.space("observation").get("_shape")) in ("[4, 84, 84]", "[84, 84, 4]")
    return settings | _reading(model) | ({} if stacked else {"preprocess": "none"})


def _reading(model: SavedModel) -> dict[str, Any]:
    """Each entry is a plain vector, unless the model has convolutions for it."""
    settings: dict[str, Any] = {"encode_as": {}}
    for name in model.entry_names() or [""]:
        layers = _extractor(model, (name,) if name else ())
        settings["encode_as"][name or "observation"] = "image" if layers else "vector"
        if layers:
            settings |= _NATURE | {"image_features": len(layers[-1][1])}
    return settings


class Weights:
    def __init__(self, model: SavedModel, agent: Any) -> None:
        self._model, self._agent, self._actions = model, agent, agent.actions
        self._encoder = agent.trunk.encoders[0]
        self._leaves = dict(leaves(agent.task.observation_spec, "observation"))

    @torch.no_grad()
    def copy(self) -> list[str]:
        """Returns remarks on what differs."""
        model, agent, remarks = self._model, self._agent, []
        self._require_same_actions()
        convolved = self._copy_images()
        network = agent.actor_policy.actor.network
        *hidden, last = _actor(model)
        self._fill(getattr(network, "advantage", network), [*hidden, self._outputs(last)])
        critics = _critics(model)
        if critics and len(critics[0]) != len(hidden) + 1:
            remarks.append("the critic begins anew, since its depth is not the actor's")
        elif model.algorithm in ("ppo", "a2c"):
            self._fill(agent.critic, critics[0])
        else:
            for member, layers in enumerate(critics):
                self._fill(agent.loss.critic.network, layers, member)
        shared = model.options.get("share_features_extractor", model.algorithm in ("ppo", "a2c", "dqn"))
        if convolved and not shared:
            remarks.append("the critic now reads the actor's convolutions, so its values begin wrong")
        for target in (module for module in agent.modules() if isinstance(module, Target)):
            target.update()
        return remarks

    def _misfit(self, what: str) -> RunError:
        advice = "Give the --env, --env-options, --wrappers and --preprocess that it was trained with."
        return RunError(f"{self._model.path} does not fit {self._agent.task.name}: {what}. {advice}")

    def _require_same_actions(self) -> None:
        """Squashed actions are stretched to the bounds, so other bounds would change them without a sign."""
        space, actions = self._model.space("action"), self._actions
        if ("Box" in space.get(":type:", "Box" * bool(actions.reals))) != bool(actions.reals):
            raise self._misfit("one has continuous actions, and the other discrete ones")
        for name in ("low", "high") if actions.reals and "..." not in space.get("low", "...") else ():
            theirs = torch.tensor([float(word) for word in re.sub(r"[][]", " ", space[name]).split()])
            if theirs.shape != (ours := getattr(actions, name).cpu()).shape or not theirs.allclose(
                ours, 1e-4, 1e-6
            ):
                raise self._misfit(
                    f"its actions have the {name} bounds {space[name]:.80}, not {ours.tolist()!s:.80}"
                )

    def _copy_images(self) -> bool:
        parts = [
            each
            for each in zip(self._encoder._paths, self._encoder.parts, strict=True)
            if type(each[1]) is Image
        ]
        for path, part in parts:
            ours: Any = [layer for layer in part.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
            for layer, (weight, bias) in zip(ours, _extractor(self._model, path), strict=True):
                if layer.weight.shape != weight.shape:
                    raise self._misfit(f"its convolutions are not for images of {list(part.shape)}")
                layer.load_state_dict({"weight": weight, "bias": bias})
        return bool(parts)

    def _inputs(self, weight: Tensor, more: int) -> Tensor:
        """A first layer's weight with its columns in our order. The last `more` are an action's."""
        encoder, names = self._encoder, self._model.entry_names()
        paths: list[Path] = [(name,) for name in names] or [()]
        if set(paths) != set(encoder._paths):
            raise self._misfit(f"it reads the entries {names}, not {encoder.names}")
        if weight.shape[1] != encoder.out_features + more:
            raise self._misfit(f"it reads {weight.shape[1] - more} numbers, not {encoder.out_features}")
        places = [encoder.columns(path) for path in paths]
        *blocks, rest = weight.split([*(place.stop - place.start for place in places), more], 1)
        ordered = {}
        for path, block in zip(paths, blocks, strict=True):
            leaf = self._leaves[path]
            if _is_picture(leaf) and not _extractor(self._model, path):
                block = block / 255
                if channels_last(leaf.shape):
                    block = block.unflatten(1, (leaf.shape[2], *leaf.shape[:2])).movedim(1, -1).flatten(1)
            ordered[path] = block
        return torch.cat([*(ordered[path] for path in encoder._paths), rest], 1)

    def _outputs(self, last: Layer) -> Layer:
        """The actor's last layer as ours writes actions. Also copies the spread."""
        weight, bias = last
        actions, weights, actor = self._actions, self._model.weights, self._agent.actor_policy.actor
        if isinstance(self._agent.task.action_spec, Binary):
            # One logit for each bit becomes a pair.
            return tuple(torch.stack((0 * each, each), 1).flatten(0, 1) for each in last)  # type: ignore[return-value]
        if len(bias) != actions.reals + actions.logits:
            raise self._misfit(f"it has {len(bias)} outputs, not {actions.reals + actions.logits}")
        log_std = weights.get("log_std", weights.get("actor.log_std"))
        if "log_std" in weights:
            # Theirs is in the env's units, and ours in half-ranges around the centre.
            centre, radius = actions.centre.cpu(), actions.radius.cpu()
            weight, bias, log_std = weight / radius[:, None], (bias - centre) / radius, log_std - radius.log()
        if log_std is not None:
            ours = actor.gsde.log_scale if hasattr(actor, "gsde") else actor.log_std
            ours[: len(log_std)] = log_std.expand(len(log_std), *ours.shape[1:])
        for spread in _layers(self._model, "actor.log_std"):
            weight, bias = torch.cat((weight, spread[0])), torch.cat((bias, spread[1]))
        return weight, bias

    def _fill(self, network: Any, layers: list[Layer], member: int | None = None) -> None:
        """Where ours is wider, its further units keep their inputs, and have no effect yet."""
        ours = [layer for layer in network.layers if hasattr(layer, "weight")]
        if len(ours) != len(layers):
            raise RunError(f"{self._model.path} has {len(layers) - 1} hidden layers. Leave out hidden.")
        layers = [
            (self._inputs(layers[0][0], 0 if member is None else self._actions.reals), layers[0][1]),
            *layers[1:],
        ]
        for layer, (weight, bias) in zip(ours, layers, strict=True):
            own, own_bias = (
                (layer.weight, layer.bias)
                if member is None
                else (layer.weight[member].T, layer.bias[member, 0])
            )
            if len(weight) > len(own):
                raise RunError(f"{self._model.path} has a layer of {len(weight)} units. Leave out hidden.")
            own[: len(weight)] = nn.functional.pad(weight, (0, own.shape[1] - weight.shape[1]))
            own_bias[: len(bias)] = bias
