"""Frozen weights in fewer bits, loss scaling, and the estimate of memory."""

import statistics

import pytest
import torch
from colour_task import ColourTask, learned, logged
from transformers import AutoModelForCausalLM, LlamaConfig

import rl_trainers
from rl_llm import load_model
from rl_trainers import RunError, Trainer
from rl_trainers.algorithms.language import memory
from rl_trainers.algorithms.language.engines import vllm_options
from rl_trainers.algorithms.language.grpo import GRPOConfig
from rl_trainers.algorithms.language.sft import SFTConfig

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda(real=True))]
SGD = {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": None}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.fixture
def task(tmp_path):
    return ColourTask(tmp_path / "task")


def stored_as(task, dtype):
    AutoModelForCausalLM.from_pretrained(task.model, dtype=dtype).save_pretrained(task.model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_frozen_weights_keep_the_checkpoints_dtype_and_the_model_learns(task, tmp_path, dtype, device):
    stored_as(task, dtype)
    trainer = task.train("grpo", tmp_path / "run", steps=40, device=device)
    kinds = {(each.requires_grad, each.dtype) for each in trainer.algorithm.model.parameters()}
    assert kinds == {(False, dtype), (True, torch.float32)}
    assert statistics.fmean(trainer.evaluate()) > 0.8
    assert ("loss_scale" in (trainer.path / "metrics.csv").read_text()) == (dtype == torch.float16)


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_in_float16_lowers_the_scale_and_costs_no_step(task, tmp_path, device):
    exact = task.train("sft", tmp_path / "exact", steps=1, **SGD)
    scaled = task.create("sft", tmp_path / "scaled", steps=1, precision="float16", device=device, **SGD)
    scaled.algorithm.loss_scale.scale = 2.0**40
    scaled.run(quiet=True)
    assert (scale := logged(scaled.path, "loss_scale")[0]) < 2**24
    assert logged(scaled.path, "grad_norm") == pytest.approx(logged(exact.path, "grad_norm"), rel=0.02)
    assert Trainer.load(scaled.path).algorithm.loss_scale.scale == scale


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_a_quantized_model_learns_resumes_and_exports(task, tmp_path, bits, device):
    stored_as(task, torch.bfloat16)
    task.train("dpo", tmp_path / "run", steps=20, quantize=bits, device=device)
    trainer = Trainer.load(tmp_path / "run", steps=40).run(quiet=True)
    layer = trainer.algorithm.model.get_submodule("base_model.model.model.layers.0.mlp.up_proj.base_layer")
    assert layer.weight.nbytes == 64 * 64 // (2 if bits == "4bit" else 1)
    assert statistics.fmean(trainer.evaluate()) == 1
    assert all("lora_" in name or "rotary" in name for name in learned(trainer))
    tokens = torch.tensor([[3, 4, 7, 2]], device=device)
    trained, merged = (each(tokens).logits.float() for each in (trainer.algorithm.model, trainer.policy()))
    assert (trained - merged).abs().max() < 0.05 * trained.abs().max()
    assert rl_trainers.main(["export", str(trainer.path), "--out", str(tmp_path / "merged")]) == 0
    assert load_model(str(tmp_path / "merged"))(tokens.cpu()).logits[0, -1, 9:].argmax() == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantize": "4bit", "lora_rank": 0}, "needs a lora_rank"),
        ({"quantize": "4bit", "shard": True}, "cannot go together"),
        ({"precision": "float16", "accumulate": 2}, "Raise batch_size"),
    ],
)
def test_settings_that_exclude_each_other_are_refused(task, tmp_path, settings, cause):
    with pytest.raises(RunError, match=cause):
        task.create("sft", tmp_path / "run", **settings)


@pytest.fixture
def large(tmp_path):
    """The config of Llama 3 8B, without weights."""
    LlamaConfig(**LLAMA_8B, dtype="bfloat16").save_pretrained(tmp_path / "large")
    return str(tmp_path / "large")


def test_the_estimate_counts_what_is_held(large):
    def parts(ranks=1, **settings):
        config = SFTConfig(model=large, dataset="rows.jsonl", **settings)
        return memory.estimate(config, load_model(large, device="meta"), ranks)

    weights, adapter = 8_030_261_248, 41_943_040
    assert parts()["weights"] == 2 * weights + 4 * adapter
    assert parts()["gradients and optimizer"] == 12 * adapter
    assert parts(quantize="4bit")["weights"] == pytest.approx(5.87e9, rel=0.01)
    assert parts(lora_rank=0)["gradients and optimizer"] == 12 * weights
    assert parts(8, lora_rank=0, shard=True)["gradients and optimizer"] == 12 * weights / 8


def test_a_run_that_cannot_fit_is_refused_before_loading_with_what_would_help(
    large, task, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "memory", lambda device: 12e9)
    with pytest.raises(RunError, match=r"weights 16\.1.* has 12\.0 GB.* GB with --quantize 4bit"):
        task.create("sft", tmp_path / "run", model=large)
    with pytest.raises(RunError, match=r"GB with --lora-rank 16.*"):
        task.create("sft", tmp_path / "run", model=large, lora_rank=0)


def test_vllm_gets_its_dtype_context_and_memory_from_the_model_and_the_run(
    large, task, tmp_path, monkeypatch
):
    learner = task.create("grpo", tmp_path / "run", engine="vllm").algorithm
    assert vllm_options(learner)["max_model_len"] == 4 + 2
    monkeypatch.setattr("rl_trainers.algorithms.language.engines.memory", lambda device: 85e9)
    learner.origin.outline, learner.player.longest_episode = load_model(large, device="meta"), 1024
    for staleness in (0, 1):
        learner.config = GRPOConfig(
            model=large, task="gsm8k", device="cuda", engine="vllm", max_staleness=staleness
        )
        options = vllm_options(learner)
        assert (options["dtype"], options["enable_sleep_mode"]) == (torch.bfloat16, not staleness)
        # Its weights, 3 GiB, and 64 episodes of 1,024 tokens at 128 KiB each.
        assert options["gpu_memory_utilization"] * 85 == pytest.approx(16.06 + 3.22 + 8.59, abs=0.1)
