"""Random models of several families, and a tokenizer of single letters. Nothing is downloaded."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

VOCABULARY = ["<unk>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyzUA: \n"]
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_ROTARY = {**_SIZES, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 64}
FAMILIES = {
    "llama": _ROTARY,
    # Learned positions, which show a fault in position ids.
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64},
    # A sliding window, and capped logits.
    "gemma2": {**_ROTARY, "sliding_window": 4, "final_logit_softcapping": 2.0},
    # A convolution, which reads its neighbours in the row whatever the mask says.
    "lfm2": {**_ROTARY, "layer_types": ["conv", "full_attention"]},
}


def small_model(family="llama", seed=0, **options):
    tokens = {"vocab_size": len(VOCABULARY), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    settings = {**FAMILIES.get(family, _ROTARY), **tokens, "initializer_range": 0.2, **options}
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    ).eval()


def letter_tokenizer():
    letters = Tokenizer(models.BPE({token: n for n, token in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    letters.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>", pad_token="</s>")


def plain_log_probs(model, tokens, start, temperature=1.0):
    """Those of `tokens[start:]`, from the model's own forward pass over this one sequence."""
    ids = torch.tensor([tokens], device=model.device)
    table = (model(input_ids=ids).logits[0, start - 1 : -1] / temperature).log_softmax(-1)
    return table.gather(1, ids[0, start:, None]).squeeze(1)
