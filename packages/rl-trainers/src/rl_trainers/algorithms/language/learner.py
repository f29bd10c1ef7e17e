"""What all language algorithms share: the model, its reference, the gradient step and the saved result."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.utils._pytree import tree_map

from rl_llm import (
    context_length,
    merged_weights,
    micro_batches,
    recompute_layers,
    sequence_log_probs,
    shares_prefixes,
)
from rl_llm.conversations import Chat
from rl_objectives.losses import LossOutput

from ...core.algorithm import Algorithm, Metrics
from ...errors import RunError, explained
from ...optim import distributed
from .batches import totals
from .config import LanguageConfig
from .loss_scale import LossScale
from .origin import Origin
from .reference import Reference
from .saving import publish, rebuilt, write_adapter, write_whole
from .sharding import as_one_pass, in_step, placed_like, shard

Loss = Callable[[TensorDict], LossOutput]


class LanguageAlgorithm(Algorithm):
    """A batch holds right-padded `tokens` and the `mask` of those to learn from."""

    config: LanguageConfig
    scores_sequences: ClassVar[bool] = False
    """Whether the model ends in one score instead of a vocabulary."""
    _ranks_share_source = True

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__(config)
        if config.batch_size < distributed.world_size():
            raise RunError(
                f"batch_size is {config.batch_size}, too few for {distributed.world_size()} processes."
            )
        self.origin = Origin(config, scorer=self.scores_sequences)
        with explained():
            tokenizer = self.origin.tokenizer()
            self.model = self.origin.trainable()
            self.images = self.origin.images(self.model)
            options = {**config.template_options, "model": self.model, "prompt_format": config.prompt_format}
            self.chat = Chat(tokenizer, options.pop("template", None), images=self.images, **options)
        dtype, on_cpu = self.origin.dtype, config.device == "cpu"
        mixed = dtype != torch.float32 and not (on_cpu and config.precision == "auto")
        self.half_type = dtype if mixed else None
        """For autocast."""
        self.loss_scale = LossScale() if dtype == torch.float16 else None
        if self.loss_scale and config.accumulate > 1:
            raise RunError("accumulate cannot go with float16. Raise batch_size, which takes no more memory.")
        if config.gradient_checkpointing:
            recompute_layers(self.model)
        self._sharded = self.origin.shards
        if self._sharded:
            shard(self.model, config.device)
        limits = filter(None, [config.max_length, context_length(self.model)])
        self.max_length: int | None = min(limits, default=None)
        self.optimizer = self.make_optimizer(self.model.parameters())
        self.reference = Reference(self.model, self.origin, needed=config.has_reference)

    def check_images(self) -> None:
        """Once the data has been read."""
        if self.images is not None and self.images.seen:
            with in_step(self.model), explained():
                self.images.check()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, self.half_type, enabled=self.half_type is not None)

    def log_probs(self, batch: TensorDict, model: Any = None) -> Tensor:
        """Of each masked token, and 0 elsewhere."""
        with self.autocast():
            model = self.model if model is None else model
            return sequence_log_probs(model, batch["tokens"], batch["mask"], temperature=self.temperature)

    @property
    def temperature(self) -> float:
        return 1.0

    def reference_log_probs(self, batch: TensorDict) -> Tensor:
        """Under the model as it was loaded, or as it was when the reference was last renewed."""
        with self.reference.active() as model:
            return self.in_parts(batch, partial(self.log_probs, model=model), model=model)

    def parts(self, batch: TensorDict) -> list[list[int]]:
        """The rows of each micro-batch. Rows with nothing masked are in none."""
        shared = shares_prefixes(self.model, batch["tokens"].shape[-1])
        return micro_batches(
            batch["tokens"], batch["mask"], self.config.micro_batch_tokens, share_prefixes=shared
        )

    @torch.no_grad()
    def in_parts(
        self, batch: TensorDict, function: Callable[[TensorDict], Tensor], *shape: int, model: Any = None
    ) -> Tensor:
        """`function` of the whole batch, one micro-batch at a time. It gives `shape` numbers a token."""
        result = torch.zeros((*batch["mask"].shape, *shape), device=batch["mask"].device)
        with in_step(self.model if model is None else model):
            for part in self.parts(batch):
                result[part] = function(batch[part])
        return result

    def descend(self, batch: TensorDict, loss: Loss) -> Metrics:
        """One gradient step. `loss` gives a micro-batch's share of the loss of all learners' rows."""
        backward, optimizers = partial(self._backward, batch, loss), self.optimizers.values()
        if self.loss_scale is None:
            sums = backward(1.0)
        else:
            sums = self.loss_scale(backward, [each for own in optimizers for each in own.parameters])
        norms = torch.stack([optimizer.step() for optimizer in optimizers])
        metrics = totals(sums) | {"grad_norm": norms.norm().item()}
        metrics |= {"loss_scale": self.loss_scale.scale} if self.loss_scale else {}
        return {name: torch.tensor(value) for name, value in metrics.items()}

    def _backward(self, batch: TensorDict, loss: Loss, scale: float) -> dict[str, Any]:
        sums: dict[str, Any] = defaultdict(float)

        def counted(rows: TensorDict, weight: float) -> Tensor:
            output = loss(rows)
            for name, value in output.metrics.items():
                sums[name] += weight * value
            # Optimizers take the mean over the learners, and shares have to add up.
            return output.loss * (weight * scale * distributed.world_size())

        for rows, weight in self._passes(batch):
            as_one_pass(self.model, partial(counted, rows, weight)).backward()
        return sums

    def _passes(self, batch: TensorDict) -> Iterator[tuple[TensorDict, float]]:
        """Micro-batches and their weights. Sharded, a rank with fewer goes on with a row that counts 0."""
        parts = self.parts(batch)
        most = len(parts)
        spare: Any = batch
        if self._sharded:
            offers = distributed.all_gather((len(parts), batch[parts[0][:1]].cpu() if parts else None))
            most, spare = max(offers, key=lambda offer: offer[0])
        yield from ((batch[part], 1.0) for part in parts)
        yield from ((spare.to(self.model.device), 0.0) for _ in range(most - len(parts)))

    def schedule(self, step: int) -> None:
        """Sets the learning rate and the reference for batch number `step`, counted from 0."""
        config = self.config
        if step and config.reference_every and not step % config.reference_every:
            self.reference.renew()
        super().schedule(step)

    def snapshot(self) -> dict[str, Any]:
        snapshot, saved = super().snapshot(), self._saved
        snapshot["weights"] = {name: each for name, each in snapshot["weights"].items() if name in saved}
        snapshot |= {"loss_scale": dict(vars(self.loss_scale))} if self.loss_scale else {}
        return snapshot | ({"reference": self.reference.weights} if self.reference.weights else {})

    def restore(self, snapshot: dict[str, Any]) -> None:
        present = dict(self.named_parameters(remove_duplicate=False))
        weights = {name: placed_like(each, present.get(name)) for name, each in snapshot["weights"].items()}
        optimizers = snapshot["optimizers"] | {"optimizer": self._placed(snapshot["optimizers"]["optimizer"])}
        missing, unknown = self.load_state_dict(weights, strict=False)
        if unfit := [*unknown, *self._saved.intersection(missing)]:
            raise KeyError(", ".join(unfit))
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(optimizers[name])
        self.updates = snapshot["updates"]
        self.reference.restore(snapshot.get("reference"))
        if self.loss_scale:
            vars(self.loss_scale).update(snapshot.get("loss_scale", {}))

    def _placed(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state of the model's optimizer, sharded as the parameters are."""
        parameters = self.optimizer.parameters
        moments = {
            place: tree_map(partial(placed_like, parameter=parameters[int(place)]), each)
            for place, each in state["moments"].items()
        }
        waiting = state["gradients"] and list(map(placed_like, state["gradients"], parameters))
        return state | {"moments": moments, "gradients": waiting}

    @property
    def _saved(self) -> set[str]:
        """The names of all tensors but the model's frozen weights, which are loaded again."""
        parameters = self.named_parameters(remove_duplicate=False)
        names = {name for name, each in parameters if each.requires_grad or not name.startswith("model.")}
        return names | {name for name, _ in self.named_buffers(remove_duplicate=False)}

    def acting(self) -> AbstractContextManager[Any]:
        """While it lasts, the model answers as the policy does."""
        return nullcontext()

    def policy_weights(self, *, as_saved: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Those of `policy`, one at a time."""
        return merged_weights(self.model, as_saved=as_saved)

    def policy_config(self) -> Any:
        config = copy.deepcopy(self.model.config)
        vars(config).pop("quantization_config", None)
        return config

    def policy(self) -> Any:
        """A plain transformers model in float32, with any adapter merged in."""
        return rebuilt(self.model, self.policy_config(), self.policy_weights(as_saved=True))

    @property
    def saves_adapter(self) -> bool:
        """An adapter is merged unless it will find its base by name."""
        return self.origin.adapted and self.origin.is_base_of(self.model)

    def publish(self, run: Path) -> None:
        with publish(run, self.chat) as folder:
            if self.saves_adapter:
                write_adapter(self.model, folder)
            else:
                write_whole(self.model, self.policy_config(), self.policy_weights(as_saved=True), folder)
