"""Where a run's model comes from: a name, which can be loaded again, or an object, which cannot."""

import os
from typing import Any

import peft
import torch
from transformers.utils import find_adapter_config_file

from rl_llm import add_adapter, add_lora, load_model, load_tokenizer

from ...config.objects import unlabelled
from ...errors import RunError
from .config import LanguageConfig


class Origin:
    def __init__(self, config: LanguageConfig, *, scorer: bool) -> None:
        self._config, self._scorer = config, scorer
        self._source = source = unlabelled(config, "model")
        self.is_object = not isinstance(source, str)
        if self.is_object and not (isinstance(source, torch.nn.Module) and hasattr(source, "name_or_path")):
            raise RunError(f"model is a {type(source).__name__}, but needs a name or a transformers model.")
        self.brings_adapter = isinstance(source, peft.PeftModel) and any(
            each.requires_grad for each in source.parameters()
        )
        """Whether it is a peft model whose own adapter is trained on."""
        self.adapted = self.brings_adapter or config.lora_rank > 0

    def tokenizer(self) -> Any:
        given = unlabelled(self._config, "tokenizer")
        if given is None and not (given := getattr(self._source, "name_or_path", self._source)):
            raise RunError("This model was not loaded by name, so give its tokenizer too: tokenizer=...")
        if isinstance(given, str):
            return load_tokenizer(given)
        if not hasattr(tokenizer := getattr(given, "tokenizer", given), "get_added_vocab"):
            raise RunError(
                f"tokenizer is a {type(given).__name__}, but needs a name or a transformers tokenizer."
            )
        return tokenizer

    def load(self) -> Any:
        """Weights that are trained stay in float32, where small steps are not rounded away."""
        config = self._config
        dtype = torch.bfloat16 if self.adapted and config.precision == "bfloat16" else torch.float32
        return load_model(self._source, scorer=self._scorer, dtype=dtype, device=config.device)

    def trainable(self) -> Any:
        """The model with its adapter, if it gets one. An object is changed in place."""
        config, model = self._config, self.load()
        if self.brings_adapter:
            if config.peft_config or config.lora_alpha or config.lora_modules or config.lora_rank != 16:
                raise RunError(
                    "The model has an adapter to train already, so give no peft_config or lora setting."
                )
        elif isinstance(model, peft.PeftModel):
            model = model.merge_and_unload().requires_grad_(True)
        elif any(hasattr(each, "base_layer") for each in model.modules()):
            raise RunError(
                "The model holds an adapter from an earlier run. Load it again, or give its policy()."
            )
        if self.brings_adapter or not self.adapted:
            for parameter in model.parameters():
                parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
            return model
        if config.peft_config is None:
            return add_lora(model, config.lora_rank, alpha=config.lora_alpha, modules=config.lora_modules)
        try:
            return add_adapter(model, peft.get_peft_config({"peft_type": "LORA", **config.peft_config}))
        except (TypeError, KeyError) as error:
            raise RunError(f"peft does not take this peft_config: {error}") from error

    def is_base_of(self, model: Any) -> bool:
        """Whether the name that an adapter records leads to the weights under it."""
        if not self.is_object:
            return find_adapter_config_file(self._source) is None
        if not (name := model.name_or_path):
            return False
        for each in model.peft_config.values():
            each.base_model_name_or_path = os.path.abspath(name) if os.path.isdir(name) else name
        if getattr(model, "is_quantized", False):  # it can be neither compared nor merged
            return True
        # Its owner may have changed it since it was loaded, by adding tokens say.
        ours = {
            key.replace(".base_layer", "").replace(".original_module", ""): value
            for key, value in model.get_base_model().named_parameters(remove_duplicate=False)
        }
        try:
            stored = load_model(name, scorer=self._scorer, dtype=model.dtype).named_parameters()
        except (OSError, ValueError):
            return False
        return all(key in ours and value.equal(ours[key].to(value)) for key, value in stored)
