"""A run's `model` folder, in the format of transformers or peft."""

import copy
import json
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoProcessor

from rl_llm import load_model, load_tokenizer
from rl_llm.conversations import Chat, Images
from rl_llm.engines import save_weights

from ...optim import distributed
from ...runs import migrations
from ...runs.run_folder import RunFolder
from .sharding import base_of, whole

_RECORD = "run.json"


@contextmanager
def publish(run: Path, chat: Chat) -> Iterator[Path | None]:
    """The folder to write the model into, or None on other ranks. It notes the run's last checkpoint."""
    if distributed.rank():
        yield None
        return
    partial, folder = run / ".model.partial", run / "model"
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    _save_readers(chat, partial)
    latest = RunFolder(run).checkpoints.latest()
    (partial / _RECORD).write_text(json.dumps(migrations.stamped({"steps": latest and int(latest.name)})))
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def _save_readers(chat: Chat, folder: Path) -> None:
    if chat.images is not None:
        chat.images.save(folder)
    chat.tokenizer.save_pretrained(folder)


def trained_weights(model: Any) -> dict[str, Tensor]:
    return {name: whole(each.detach()) for name, each in model.named_parameters() if each.requires_grad}


def write_adapter(model: Any, folder: Path | None) -> None:
    weights = trained_weights(model)
    if folder is not None:
        model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)


def write_whole(model: Any, config: Any, weights: Iterable[tuple[str, Tensor]], folder: Path | None) -> None:
    """Never holds more than a file's worth of `weights`. Ranks without a `folder` help to gather them."""
    if folder is None:
        deque(weights, maxlen=0)
        return
    save_weights(weights, folder)
    config.architectures, config.dtype = [_plain_class(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")


def rebuilt(model: Any, config: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
    """A new model like `model`, in float32, from the tensors of a checkpoint."""
    state = {name: each.to("cpu", copy=True) for name, each in weights}
    with torch.random.fork_rng(devices=[]):
        plain = _plain_class(model).from_pretrained(
            None, config=config, state_dict=state, dtype=torch.float32
        )
    plain.name_or_path = plain.config.name_or_path = model.name_or_path
    if model.can_generate():
        plain.generation_config = copy.deepcopy(model.generation_config)
    return plain.to(model.device).eval()


def _plain_class(model: Any) -> Any:
    return next(each for each in type(base_of(model)).__mro__ if not hasattr(each, "unshard"))


def published(run: Path, steps: int, scorer: bool) -> tuple[Any, Any] | None:
    """The merged model and its chat, if the folder is of that step. After a kill it may be older."""
    folder = run / "model"
    if not (folder / _RECORD).exists():
        return None
    record = json.loads((folder / _RECORD).read_bytes())
    migrations.readable(record.get("format"), folder / _RECORD)
    if record["steps"] != steps:
        return None
    model = load_model(str(folder), scorer=scorer)
    sees = (folder / "processor_config.json").exists()
    images = Images(model, AutoProcessor.from_pretrained(folder)) if sees else None
    return model, Chat(load_tokenizer(str(folder)), model=model, images=images)


def save_whole(model: Any, chat: Chat, folder: Path, dtype: torch.dtype) -> None:
    """Its generation config gets the stop tokens of training, so that other programs stop where ours did."""
    if model.can_generate():
        model.generation_config.eos_token_id = chat.stop_ids or None
    model.to(dtype).save_pretrained(folder)
    _save_readers(chat, folder)
