import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small_models import FAMILIES, plain_log_probs, small_model

from rl_llm import add_lora, load_model, merged_weights, micro_batches, pad, sequence_log_probs
from rl_llm.log_probs import token_log_probs
from rl_llm.models import recompute_layers
from rl_llm.prefix_tree import PrefixTree

SYSTEM = [5, 2, 6, 9, 9, 4]
PROMPTS = [[*SYSTEM, 7]] * 3 + [[*SYSTEM, 8, 3, 3]] * 2
COMPLETIONS = [[7, 2], [7, 4, 4, 2], [7, 2], [11], [12, 13, 2]]
SEQUENCES = [prompt + completion for prompt, completion in zip(PROMPTS, COMPLETIONS, strict=True)]
TOKENS = pad(SEQUENCES)
MASK = pad(
    [[False] * len(p) + [True] * len(c) for p, c in zip(PROMPTS, COMPLETIONS, strict=True)], torch.bool
)
ragged = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8)


def input_sizes(model):
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
    return sizes


def gradients(model, log_probs):
    weights = torch.linspace(-1, 2, len(log_probs), dtype=log_probs.dtype)
    return torch.autograd.grad(
        log_probs @ weights, [each for each in model.parameters() if each.requires_grad]
    )


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_sharing_prefixes_changes_neither_log_probs_nor_gradient(family, recomputed):
    model = small_model(family).double()
    alone = zip(SEQUENCES, map(len, PROMPTS), strict=True)
    expected = torch.cat([plain_log_probs(model, tokens, start, 0.7) for tokens, start in alone])
    expected_gradients = gradients(model, expected)
    if recomputed:
        recompute_layers(model)
    sizes = input_sizes(model)
    found = sequence_log_probs(model, TOKENS, MASK, temperature=0.7)[MASK]
    # 6 shared by all, 1 and 3 for the two prompts, and 3 and 2 for the completions, less their last tokens.
    assert sizes == [15 if family in ("llama", "gpt2") else 5 * 11]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients(model, found), expected_gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("share", [False, True])
def test_a_padding_id_inside_the_prompt_is_attended(share):
    model = small_model()
    tokens, mask = torch.tensor([[5, 2, 6, 7, 2, 2, 2]] * 2), torch.tensor([[0, 0, 0, 1, 1, 0, 0]] * 2).bool()
    found = sequence_log_probs(model, tokens, mask, share_prefixes=share)[0]
    assert (found[3:] != 0).tolist() == [True, True, False, False]
    torch.testing.assert_close(found[3:5], plain_log_probs(model, [5, 2, 6, 7, 2], 3))


def test_logits_exist_only_in_chunks_and_give_the_same_gradient():
    head, hidden, tokens = torch.nn.Linear(4, 9), torch.randn(10, 4), torch.randint(9, (10,))
    expected = head(hidden).log_softmax(-1)[range(10), tokens]
    sizes = []
    head.register_forward_pre_hook(lambda _, rows: sizes.append(len(rows[0])))
    found = token_log_probs(hidden, tokens, head=head, chunk_size=4)
    torch.testing.assert_close(gradients(head, found), gradients(head, expected))
    assert sizes == [4, 4, 2, 4, 4]


@given(ragged)
def test_the_tree_holds_each_prefix_once_and_shows_a_token_only_its_past(sequences):
    tree = PrefixTree(sequences)
    assert len(tree.tokens) == len({tuple(row[: n + 1]) for row in sequences for n in range(len(row))})
    visible = tree.visible(torch.device("cpu"))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert [(tree.positions[node], tree.tokens[node]) for node in path] == list(enumerate(sequence))
        for place, node in enumerate(path):
            assert visible[node].nonzero().flatten().tolist() == path[: place + 1]


@given(ragged, st.integers(1, 20), st.booleans())
def test_micro_batches_hold_each_row_once_within_the_limit(sequences, limit, shared):
    mask = pad([[True] * len(row) for row in sequences], torch.bool)
    parts = micro_batches(pad(sequences), mask, limit, share_prefixes=shared)
    assert sorted(row for part in parts for row in part) == list(range(len(sequences)))
    for rows in ([sequences[row] for row in part] for part in parts if len(part) > 1):
        assert (len(PrefixTree(rows).tokens) if shared else len(rows) * max(map(len, rows))) <= limit


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_merged_weights_and_a_saved_adapter_give_the_adapted_model(family, tmp_path):
    small_model(family).save_pretrained(tmp_path / "base")
    adapted, plain = add_lora(load_model(str(tmp_path / "base")), 2), small_model(family)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    expected = sequence_log_probs(adapted, TOKENS, MASK)
    assert (expected - sequence_log_probs(plain, TOKENS, MASK)).abs().max() > 0.1
    assert not plain.load_state_dict(dict(merged_weights(adapted)), strict=False).unexpected_keys
    adapted.save_pretrained(tmp_path / "adapter")
    for model in (adapted, plain, load_model(str(tmp_path / "adapter"))):
        torch.testing.assert_close(sequence_log_probs(model, TOKENS, MASK), expected, atol=1e-4, rtol=0)


def test_the_first_token_cannot_be_scored():
    with pytest.raises(ValueError, match="nothing predicts"):
        sequence_log_probs(small_model(), TOKENS, torch.ones_like(MASK))
