"""Post-training of language models: models, log-probabilities and token-level losses."""

from . import conversations, engines, tasks, tools
from .adapters import add_adapter, add_lora, merged_weights
from .log_probs import token_divergences, token_log_probs
from .losses import PolicyLoss, kl_estimate, minor_sft_loss, sft_loss
from .masks import last_token, pad, padding_mask, spread
from .models import context_length, load_model, load_tokenizer, output_head, recompute_layers, shares_prefixes
from .preferences import dpo_loss, ipo_loss, kto_loss, orpo_loss, preference_loss, simpo_loss
from .prefix_tree import micro_batches
from .scoring import hidden_states, predicting_states, sequence_log_probs
from .values import ActionValueHead, ValueHead, ilql_loss, token_gae, value_loss

__all__ = [
    "ActionValueHead",
    "PolicyLoss",
    "ValueHead",
    "add_adapter",
    "add_lora",
    "context_length",
    "conversations",
    "dpo_loss",
    "engines",
    "hidden_states",
    "ilql_loss",
    "ipo_loss",
    "kl_estimate",
    "kto_loss",
    "last_token",
    "load_model",
    "load_tokenizer",
    "merged_weights",
    "micro_batches",
    "minor_sft_loss",
    "orpo_loss",
    "output_head",
    "pad",
    "padding_mask",
    "predicting_states",
    "preference_loss",
    "recompute_layers",
    "sequence_log_probs",
    "sft_loss",
    "shares_prefixes",
    "simpo_loss",
    "spread",
    "tasks",
    "token_divergences",
    "token_gae",
    "token_log_probs",
    "tools",
    "value_loss",
]
