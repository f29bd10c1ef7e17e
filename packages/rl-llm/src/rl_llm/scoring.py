"""Hidden states and log-probabilities of right-padded sequences, only where a mask needs them."""

from typing import Any

import torch
from torch import Tensor

from rl_objectives.functional import require_same_shape

from .log_probs import token_log_probs
from .masks import pad, spread
from .models import body, output_head, shares_prefixes, without_adapter_wrapper
from .prefix_tree import PrefixTree, needed_tokens


def hidden_states(model: Any, tokens: Tensor, mask: Tensor, *, share_prefixes: bool = True) -> Tensor:
    """`[masked, width]`: the last hidden state of `model` after each token in `mask`, in row order.

    `tokens` is `[..., token]`. A row starts at index 0 and is read up to its last masked token. What follows
    that is padding. With `share_prefixes`, a start that rows have in common is computed once, if the model
    allows.
    """
    require_same_shape(tokens=tokens, mask=mask)
    model = without_adapter_wrapper(model)
    sequences = needed_tokens(tokens, mask)
    longest, width = max(map(len, sequences)), model.config.get_text_config().hidden_size
    if not longest:
        return torch.zeros((0, width), dtype=model.dtype, device=tokens.device)
    wanted = mask.flatten(0, -2)[:, :longest]
    if share_prefixes and shares_prefixes(model, longest):
        tree = PrefixTree(sequences)
        # Multiplications in a layer, in units of 2 x width. Only plain rows can skip the masked half.
        nodes, padded = len(tree.tokens), len(sequences) * longest
        if nodes * (6 * width + nodes) < padded * (6 * width + longest / 2):
            paths = pad(tree.paths).to(tokens.device)
            return _tree_states(model, tree, tokens.device).index_select(0, paths[wanted])
    # No token attends to the padding after it, so a causal model needs no attention mask.
    rows = tokens.flatten(0, -2)[:, :longest]
    attended = torch.ones_like(rows)
    return body(model)(input_ids=rows, attention_mask=attended, use_cache=False)[0][wanted]


def _tree_states(model: Any, tree: PrefixTree, device: torch.device) -> Tensor:
    bias = torch.where(tree.visible(device), 0.0, -torch.inf).to(model.dtype)
    return body(model)(
        input_ids=torch.tensor([tree.tokens], device=device),
        position_ids=torch.tensor([tree.positions], device=device),
        attention_mask=bias[None, None],
        use_cache=False,
    )[0][0]


def predicting_states(model: Any, tokens: Tensor, mask: Tensor, *, share_prefixes: bool = True) -> Tensor:
    """`[masked, width]`: the hidden state that predicts each masked token, which is the one before it.

    `model`, `tokens`, `mask` and `share_prefixes` are as in `hidden_states`.
    """
    if mask[..., 0].any():
        raise ValueError("The mask holds the first token of a sequence, but nothing predicts that one.")
    return hidden_states(model, tokens, mask.roll(-1, -1), share_prefixes=share_prefixes)


def sequence_log_probs(
    model: Any, tokens: Tensor, mask: Tensor, *, temperature: float = 1.0, share_prefixes: bool = True
) -> Tensor:
    """The log-probability at `temperature` of each masked token, and 0 elsewhere.

    `model`, the right-padded `tokens`, `mask` and `share_prefixes` are as in `hidden_states`.
    """
    hidden = predicting_states(model, tokens, mask, share_prefixes=share_prefixes)
    scores = token_log_probs(hidden, tokens[mask], head=output_head(model), temperature=temperature)
    return spread(scores, mask)
