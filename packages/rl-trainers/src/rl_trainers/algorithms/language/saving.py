"""A run's `model` folder, in the format of transformers or peft."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from rl_llm import load_model, load_tokenizer
from rl_llm.conversations import Chat

from ...runs import migrations
from ...runs.run_folder import RunFolder

_RECORD = "run.json"


def publish(model: Any, tokenizer: Any, run: Path) -> None:
    """Writes it after the run's last checkpoint, and notes which that was."""
    partial, folder = run / ".model.partial", run / "model"
    shutil.rmtree(partial, ignore_errors=True)
    model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    latest = RunFolder(run).checkpoints.latest()
    (partial / _RECORD).write_text(json.dumps(migrations.stamped({"steps": latest and int(latest.name)})))
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def published(run: Path, steps: int, scorer: bool) -> tuple[Any, Any] | None:
    """The merged model and the tokenizer, if the folder is of that step. After a kill it may be older."""
    folder = run / "model"
    if not (folder / _RECORD).exists():
        return None
    record = json.loads((folder / _RECORD).read_bytes())
    migrations.readable(record.get("format"), folder / _RECORD)
    if record["steps"] != steps:
        return None
    return load_model(str(folder), scorer=scorer), load_tokenizer(str(folder))


def save_whole(model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype) -> None:
    """Its generation config gets the stop tokens of training, so that other programs stop where ours did."""
    if model.can_generate():
        model.generation_config.eos_token_id = Chat(tokenizer, model=model).stop_ids or None
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
