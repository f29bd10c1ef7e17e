"""Images in prompts. Among token ids an image stands as an id of its own, once for each of its tokens.

Equal ids then still mean equal inputs, so batching, shared prefixes and the engine need know nothing of
images. A hook on the model puts each image's features in its places.
"""

import inspect
import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..errors import require
from ..models import body, without_adapter_wrapper
from .pictures import Picture

_KEPT_FEATURES = 256
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


class Images:
    """Lets `model` see images: give it to `Chat`. The image encoder is not trained.

    `processor` is a transformers processor or the name of one, which is loaded when the first image comes.
    `options` then replace its settings, such as `do_image_splitting=False`.
    """

    def __init__(self, model: Any, processor: Any, **options: Any) -> None:
        self._model, self._given, self._options = without_adapter_wrapper(model), processor, options
        self._pictures: dict[int, Picture] = {}
        self._expansion = lru_cache(None)(self._expansion_of)
        self._features = lru_cache(_KEPT_FEATURES)(self._features_of)
        self.show_to(model)

    @cached_property
    def processor(self) -> Any:
        """The transformers processor."""
        given = self._given
        processor = (
            require("transformers").AutoProcessor.from_pretrained(given) if isinstance(given, str) else given
        )
        for name, value in self._options.items():
            owner = next(
                (each for each in (processor.image_processor, processor) if hasattr(each, name)), None
            )
            if owner is None:
                raise ValueError(f"{type(processor).__name__} has no option {name!r}.")
            setattr(owner, name, type(getattr(owner, name))(**value) if isinstance(value, dict) else value)
        return processor

    @property
    def seen(self) -> int:
        """The number of different images so far."""
        return len(self._pictures)

    def show_to(self, model: Any) -> None:
        """Lets a copy of the model see the images too."""
        model = without_adapter_wrapper(model)
        if hasattr(model, "_image_hook"):  # of an earlier run
            model._image_hook.remove()
        model._image_hook = body(model).register_forward_pre_hook(self._embed, with_kwargs=True)
        known = inspect.signature(body(model).forward).parameters
        # Its mask or its positions depend on where the images are.
        model._needs_plain_rows = lambda: self.seen > 0 and any(name in known for name in _TOKEN_TYPES)

    def save(self, folder: str | os.PathLike) -> None:
        """Writes the processor into a model's `folder`, if it is in use."""
        if self._pictures or not isinstance(self._given, str):
            self.processor.save_pretrained(folder)

    def _expanded(self, pieces: Sequence[str], pictures: Sequence[Picture]) -> list[str]:
        """A conversation's text, with all of each image's tokens in place of the template's one."""
        marker, waiting = self.processor.image_token, list(pictures)
        if (found := sum(piece.count(marker) for piece in pieces)) != len(pictures):
            raise ValueError(f"The conversation has {len(pictures)} images, but {marker} {found} times.")
        expanded = []
        for piece in pieces:
            first, *others = piece.split(marker)
            expanded.append(
                first + "".join(self._expansion(waiting.pop(0).size)[0] + each for each in others)
            )
        return expanded

    def _marked(self, ids: list[int], pictures: Sequence[Picture]) -> list[int]:
        """The ids of that text, with each image's own in place of its tokens."""
        self._pictures |= {each.id: each for each in pictures}
        own = (each.id for each in pictures for _ in range(self._expansion(each.size)[1]))
        return [next(own, token) if token == self._token else token for token in ids]

    @cached_property
    def _token(self) -> int:
        return self._model.config.image_token_id

    def _processed(self, image: Any, text: str = "") -> Any:
        text = self.processor.image_token + text
        return self.processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt")

    def _expansion_of(self, size: tuple[int, int]) -> tuple[str, int, Tensor | None]:
        """The text for an image of that size, how many of its tokens are features, and their grid."""
        inputs = self._processed(require("PIL.Image").new("RGB", size))
        ids = inputs["input_ids"][0].tolist()
        text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text, ids.count(self._token), inputs.get("image_grid_thw")

    @torch.no_grad()
    def _features_of(self, image_id: int) -> Tensor:
        encode = body(self._model).get_image_features
        inputs = self._processed(self._pictures[image_id].open()).to(self._model.device, self._model.dtype)
        known = inspect.signature(encode).parameters
        # Kept for other passes, so they must not depend on what the present one computes in.
        with torch.autocast(self._model.device.type, enabled=False):
            found = encode(**{name: each for name, each in inputs.items() if name in known}, return_dict=True)
        return torch.cat([each.flatten(0, -2) for each in found.pooler_output]).cpu()

    def _embed(self, module: Any, _: Any, options: dict[str, Any]) -> Any:
        ids = options.get("input_ids")
        if not self._pictures or ids is None or "pixel_values" in options:
            return None
        is_image, options = ids < 0, dict(options)
        if hasattr(module, "get_rope_index"):
            options["position_ids"] = self._grid_positions(module, ids, options)
        if is_image.any():
            embeddings = module.get_input_embeddings()(ids.clamp(min=0)).clone()
            for image_id in ids[is_image].unique().tolist():
                places, features = ids == image_id, self._features(image_id).to(embeddings)
                embeddings[places] = features[(places.cumsum(-1)[places] - 1) % len(features)]
            known = inspect.signature(module.forward).parameters
            options |= {"input_ids": None, "inputs_embeds": embeddings}
            options |= {name: is_image.long() for name in _TOKEN_TYPES if name in known}
        return (), options

    def _grid_positions(self, module: Any, ids: Tensor, options: dict[str, Any]) -> Tensor:
        """Qwen's M-RoPE: an image's tokens have rows and columns, and the text after it moves up."""
        history, real = vars(module).pop("_history", ids), options["attention_mask"]
        grids: list[Any] = []
        for row in history.tolist():
            for image_id, run in groupby(row):
                if image_id < 0:
                    _, count, grid = self._expansion(self._pictures[image_id].size)
                    grids += [grid] * -(-len(list(run)) // count)
        grid = torch.cat(grids).to(ids.device) if grids else None
        positions, _ = module.get_rope_index(
            history, (history < 0).int(), image_grid_thw=grid, attention_mask=real
        )
        return positions[..., -ids.shape[1] :]

    @torch.no_grad()
    def check(self) -> None:
        """Raises unless the model makes of the first image what it does in its own forward pass."""
        model, inner, picture = self._model, body(self._model), next(iter(self._pictures.values()))
        inputs = self._processed(picture.open(), "a b").to(model.device, model.dtype)
        ids = inputs["input_ids"]
        theirs = inner(**inputs, use_cache=False)[0].float()
        marked = torch.where(ids == self._token, picture.id, ids)
        ours = inner(input_ids=marked, attention_mask=torch.ones_like(ids), use_cache=False)[0].float()
        if (ours - theirs).abs().max() > 0.02 * theirs.abs().max():
            raise ValueError(f"{type(model).__name__} takes in images in a way that is not supported.")
