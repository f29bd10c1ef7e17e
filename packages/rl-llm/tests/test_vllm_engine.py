"""Against a real vLLM: `nox -s vllm`."""

import pytest
from engine_contract import EngineContract
from small_models import letter_tokenizer

from rl_llm.engines import VLLMEngine

pytestmark = pytest.mark.heavy


class TestVLLM(EngineContract):
    tolerance = 0.02
    options = {"head_dim": 64, "hidden_size": 64, "max_position_embeddings": 512}  # noqa: RUF012

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("model")
        cls().model().save_pretrained(folder)
        letter_tokenizer().save_pretrained(folder)
        with VLLMEngine(
            str(folder), dtype="float32", enforce_eager=True, gpu_memory_utilization=0.2
        ) as engine:
            yield engine
