import pytest
import torch
from engine_contract import PROMPTS, EngineContract, gap
from small_models import FAMILIES, letter_tokenizer, plain_log_probs, small_model

from rl_llm import sequence_log_probs
from rl_llm.engines import Sampling, TransformersEngine

pytestmark = pytest.mark.cuda
DEVICE = "cuda"


class TestTransformersOnGpu(EngineContract):
    tolerance = 2e-3

    @pytest.fixture
    def engine(self):
        return TransformersEngine(small_model().to(DEVICE), letter_tokenizer())


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_prompts_survive_mixed_precision_kernels(family):
    engine = TransformersEngine(small_model(family).to(DEVICE), letter_tokenizer(), autocast=torch.bfloat16)
    assert gap(small_model(family), PROMPTS, engine.generate(PROMPTS, Sampling(8, seed=0))) < 0.25


@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-3), (True, 0.1)])
def test_shared_prefixes_give_the_plain_gradient(half, tolerance):
    model = small_model().to(DEVICE)
    rows = [[5, 2, 6, 9, 9, 4, 7, 3, first, 2] for first in range(3, 10)]
    tokens = torch.tensor(rows, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=half):
        shared = sequence_log_probs(model, tokens, (torch.arange(10, device=DEVICE) >= 8).expand_as(tokens))
    found, expected = (
        torch.cat([each.flatten() for each in torch.autograd.grad(total, list(model.parameters()))])
        for total in (shared.sum(), sum(plain_log_probs(model, row, 8).sum() for row in rows))
    )
    assert (found - expected).norm() < tolerance * expected.norm()
