"""Against a real vLLM: `nox -s vllm`."""

import peft
import pytest
import torch
from engine_contract import PROMPTS, EngineContract, gap
from small_models import letter_tokenizer, small_model
from vllm_server import served

from rl_llm import add_lora, merged_weights
from rl_llm.engines import Sampling, VLLMEngine, VLLMServers

pytestmark = pytest.mark.heavy
# With the output layer among them, vLLM's CPU build fails to score a prompt.
ADAPTED = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
SIZES = {"head_dim": 64, "hidden_size": 64, "max_position_embeddings": 512}


def saved(model, folder):
    model.save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return str(folder)


def randomly_adapted(model):
    model = add_lora(model, 4)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


class VLLMContract(EngineContract):
    tolerance, options = 0.02, SIZES

    def test_each_adapter_replaces_the_last_and_its_cached_prompt(self, engine):
        prompts, sampling = [torch.randint(3, 30, (300,)).tolist()] * 2, Sampling(8, stop=(), seed=0)
        try:
            for seed in (1, 2, 3):
                model = self.model()
                torch.manual_seed(seed)
                model = randomly_adapted(model)
                assert gap(model, prompts, engine.generate(prompts, sampling)) > 0.5
                engine.load_adapter(
                    model.active_peft_config.to_dict(), peft.get_peft_model_state_dict(model).items()
                )
                assert gap(model, prompts, engine.generate(prompts, sampling)) < self.tolerance
        finally:
            engine.load_weights(merged_weights(self.model()))


class TestInThisProcess(VLLMContract):
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        folder = saved(cls().model(), tmp_path_factory.mktemp("model"))
        lora = {"enable_lora": True, "lora_target_modules": ADAPTED}
        with VLLMEngine(folder, dtype="float32", enforce_eager=True, **lora) as engine:
            yield engine


class TestServer(VLLMContract):
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        folder = saved(cls().model(), tmp_path_factory.mktemp("model"))
        with (
            served(folder, "--dtype=float32", "--enable-lora", "--lora-target-modules", *ADAPTED) as url,
            VLLMServers(url, letter_tokenizer()) as engine,
        ):
            yield engine


def test_a_mixture_of_experts_gets_its_weights_under_the_checkpoints_names(tmp_path):
    def mixtral():
        return small_model("mixtral", **SIZES, intermediate_size=64, initializer_range=0.1)

    changed, sampling = randomly_adapted(mixtral()), Sampling(8, stop=(), seed=0)
    with VLLMEngine(saved(mixtral(), tmp_path), dtype="float32", enforce_eager=True) as engine:
        assert gap(mixtral(), PROMPTS, engine.generate(PROMPTS, sampling)) < 0.02
        assert gap(changed, PROMPTS, engine.generate(PROMPTS, sampling)) > 0.5
        engine.load_weights(merged_weights(changed, as_saved=True))
        assert gap(changed, PROMPTS, engine.generate(PROMPTS, sampling)) < 0.02
