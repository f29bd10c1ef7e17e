"""Losses, returns and memory on a GPU."""

import pytest
import torch
from loss_cases import CASES, evaluate, make_case
from torch.testing import assert_close

from rl_objectives.functional import gae
from rl_objectives.nn import GRU, LSTM, Transformer

pytestmark = pytest.mark.cuda
# The GPU's random numbers differ from the CPU's.
RANDOM = ["reinforce-baseline", "ppo-kl", "td3", "td3-hybrid", "sac-hybrid", "redq", "crossq-hybrid"]
RANDOM += ["cql", "gail"]


@pytest.mark.parametrize("name", CASES)
def test_losses_match_the_cpu_and_never_wait_for_the_gpu(name):
    (on_cpu, batch), (on_gpu, _) = make_case(name), make_case(name)
    batch["mask"] = torch.rand(batch.shape) < 0.8
    on_gpu, gpu_batch = on_gpu.cuda(), batch.to("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = on_gpu(gpu_batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.loss.isfinite()
    on_cpu(batch)
    if name not in RANDOM:
        assert_close(evaluate(on_gpu, gpu_batch)[1], evaluate(on_cpu, batch)[1], check_device=False)
    on_gpu.update_targets(0.1)
    on_cpu.update_targets(0.1)
    assert_close(dict(on_gpu.named_parameters()), dict(on_cpu.named_parameters()), check_device=False)


@pytest.mark.parametrize("name", ["ppo", "double-dqn", "c51", "sac", "crossq"])
@pytest.mark.cuda(real=True)
def test_inductor_gives_the_eager_gradients(name):
    (eager, batch), (compiled, _) = make_case(name), make_case(name)
    batch = batch.set("mask", torch.rand(batch.shape) < 0.8).to("cuda")
    torch.compiler.reset()
    output, gradients = evaluate(compiled.cuda(), batch, torch.compile(compiled, fullgraph=True))
    expected, expected_gradients = evaluate(eager.cuda(), batch)
    assert_close((output.loss, output.priority), (expected.loss, expected.priority))
    assert_close(gradients, expected_gradients)


def test_gae_matches_the_cpu():
    inputs = *torch.randn(3, 4, 100), *(torch.rand(2, 4, 100) < 0.05)
    assert_close(gae(*(x.cuda() for x in inputs)), gae(*inputs), check_device=False)


@pytest.mark.parametrize("kind", [LSTM, GRU, Transformer])
def test_memory_matches_the_cpu(kind):
    memory = kind(3, 8, 2).double()
    inputs = (
        torch.randn(4, 20, 3).double(),
        torch.zeros(4, memory.state_size).double(),
        torch.rand(4, 20) < 0.1,
    )
    expected = memory(*inputs)
    assert_close(memory.cuda()(*(x.cuda() for x in inputs)), expected, check_device=False)
