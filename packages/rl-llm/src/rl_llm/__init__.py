"""Token-level losses for post-training language models."""

from .log_probs import token_log_probs
from .losses import PolicyLoss, dpo_loss, kl_estimate, sft_loss
from .masks import attention_mask, completion_mask, position_ids

__all__ = [
    "PolicyLoss",
    "attention_mask",
    "completion_mask",
    "dpo_loss",
    "kl_estimate",
    "position_ids",
    "sft_loss",
    "token_log_probs",
]
