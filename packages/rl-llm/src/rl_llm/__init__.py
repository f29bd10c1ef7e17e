"""Post-training of language models: models, log-probabilities and token-level losses."""

from . import conversations, engines, tasks, tools
from .losses import PolicyLoss, dpo_loss, kl_estimate, minor_sft_loss, preference_loss, sft_loss
from .masks import pad, padding_mask
from .models import add_lora, load_model, load_tokenizer, merged_weights
from .prefix_tree import micro_batches
from .scoring import hidden_states, predicting_states, sequence_log_probs
from .values import ActionValueHead, ValueHead, ilql_loss, token_gae, value_loss

__all__ = [
    "ActionValueHead",
    "PolicyLoss",
    "ValueHead",
    "add_lora",
    "conversations",
    "dpo_loss",
    "engines",
    "hidden_states",
    "ilql_loss",
    "kl_estimate",
    "load_model",
    "load_tokenizer",
    "merged_weights",
    "micro_batches",
    "minor_sft_loss",
    "pad",
    "padding_mask",
    "predicting_states",
    "preference_loss",
    "sequence_log_probs",
    "sft_loss",
    "tasks",
    "token_gae",
    "tools",
    "value_loss",
]
