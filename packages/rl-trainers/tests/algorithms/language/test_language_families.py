"""Tiny random models of the common families, each through sampling, scoring, an update, a sync and a save."""

import pytest
import torch
import transformers
from colour_task import PROMPTS, ColourTask, logged
from safetensors.torch import load_file

import rl_trainers
from rl_llm import load_model, merged_weights

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_ROTARY = {**_SIZES, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 64}
_EXPERTS = {**_ROTARY, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_STATE = {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 8}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_HALF_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {**_HALF_LINEAR, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_ROUTED = {**_EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64},
    "gemma2": {**_ROTARY, "sliding_window": 4, "final_logit_softcapping": 2.0},
    "lfm2": {**_ROTARY, "layer_types": ["conv", "full_attention"]},
    **dict.fromkeys(["llama", "qwen2", "qwen3", "mistral", "phi3", "olmo3", "smollm3"], _ROTARY),
    "gemma3_text": {**_ROTARY, "sliding_window": 4},
    "gemma4_text": {**_ROTARY, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8},
    "granite": {**_ROTARY, "logits_scaling": 2.0},
    "cohere2": _ROTARY,
    # Mixtures of experts.
    "mixtral": {**_ROTARY, "num_local_experts": 4},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4},
    "gpt_oss": {**_ROTARY, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "llama4_text": {**_ROTARY, "num_local_experts": 4, "intermediate_size_mlp": 48},
    "glm4_moe": _ROUTED,
    "deepseek_v3": {**_ROUTED, **_LATENT, "head_dim": 8, "num_key_value_heads": 2},
    # State-space models, and hybrids of those with attention.
    "mamba": _STATE,
    "falcon_mamba": _STATE,
    "mamba2": {**_STATE, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 16},
    "qwen3_5_text": {**_ROTARY, **_DELTA},
    "qwen3_next": {**_EXPERTS, **_DELTA, "num_experts": 4, "shared_expert_intermediate_size": 24},
    "falcon_h1": {**_ROTARY, **_MAMBA2, "mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "jamba": {**_ROTARY, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {**_ROTARY, **_MAMBA2, **_HALF_LINEAR, "num_local_experts": 4},
    "nemotron_h": {
        **{name: size for name, size in _ROTARY.items() if name != "num_hidden_layers"},
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 16,
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
    },
}
_VISION = {**_SIZES, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
# Checkpoints that hold an image encoder too, with the family of their text model.
WITH_IMAGES = {
    "gemma3": ("gemma3_text", {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "mistral3": ("mistral", {"vision_config": _VISION}),
    "llama4": (
        "llama4_text",
        {
            "vision_config": {
                **_VISION,
                "intermediate_size": 128,
                "vision_output_dim": 32,
                "projector_input_dim": 32,
                "projector_output_dim": 32,
            }
        },
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "vision_config": {
                "depth": 1,
                "hidden_size": 32,
                "intermediate_size": 32,
                "num_heads": 2,
                "out_hidden_size": 32,
            }
        },
    ),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return transformers.AutoTokenizer.from_pretrained(ColourTask(tmp_path_factory.mktemp("words")).model)


def random_model(family):
    text_family, others = WITH_IMAGES.get(family, (family, None))
    ids = {"vocab_size": 11, "bos_token_id": None, "pad_token_id": None, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(
        text_family, initializer_range=0.2, **FAMILIES[text_family] | ids
    )
    if others is None:
        return transformers.AutoModelForCausalLM.from_config(config)
    config = transformers.AutoConfig.for_model(family, text_config=config.to_dict(), **others)
    return transformers.AutoModelForImageTextToText.from_config(config)


@torch.no_grad()
def log_probs(model, tokens):
    """By the model's own forward pass over one sequence."""
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", [*FAMILIES, *WITH_IMAGES])
def test_a_family_samples_scores_learns_syncs_and_saves(family, tokenizer, tmp_path):
    base, run, merged = (tmp_path / name for name in ("base", "run", "merged"))
    random_model(family).save_pretrained(base)
    tokenizer.save_pretrained(base)
    # Of unlike lengths, so that some are padded.
    rows = [{"prompt": prompt.split(" ", number)[-1]} for number, (prompt, _) in enumerate(PROMPTS[:3])]
    settings = {"batch_size": 3, "samples": 3, "max_new_tokens": 4, "steps": 1, "lr": 0.03, "lora_rank": 2}
    trainer = rl_trainers.train(
        "grpo",
        model=base,
        task=rows,
        reward=lambda completion: len(completion),
        out=run,
        quiet=True,
        **settings,
    )
    assert logged(run, "log_prob_gap")[0] < 1e-4
    model = trainer.algorithm.model
    assert all(value.any() for name, value in model.named_parameters() if "lora_B" in name)

    # An engine with a copy of its own, which the adapted weights have to reach.
    vars(trainer.algorithm.config)["max_staleness"] = 1
    source = trainer.algorithm.source()
    batch = next(source.advance()).reshape(-1)
    source.close()
    for row in batch:
        torch.testing.assert_close(
            row["log_prob"][row["mask"]], log_probs(model, row["tokens"])[row["mask"][1:]], atol=1e-4, rtol=0
        )

    assert rl_trainers.main(["export", str(run), "--out", str(merged)]) == 0
    tokens = batch["tokens"][0]
    assert (log_probs(load_model(str(base)), tokens) - log_probs(model, tokens)).abs().max() > 0.01
    for folder in (run / "model", merged):
        torch.testing.assert_close(
            log_probs(load_model(str(folder)), tokens), log_probs(model, tokens), atol=1e-4, rtol=0
        )
    # vLLM is sent the tensors of a checkpoint, under its names.
    sent, stored = dict(merged_weights(model, as_saved=True)), load_file(base / "model.safetensors")
    if family == "llama4":  # loaded as its text model alone, whose names lack this
        sent = {f"language_model.{name}": each for name, each in sent.items()}
    assert {name: each.shape for name, each in sent.items()} == {name: stored[name].shape for name in sent}
