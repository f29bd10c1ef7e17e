import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_contract import PROMPTS, EngineContract, gap
from small_models import FAMILIES, VOCABULARY, letter_tokenizer, small_model

from rl_llm import merged_weights
from rl_llm.engines import BatchingEngine, Sampling, TransformersEngine, WeightBroadcast, WeightFiles


@pytest.fixture(scope="module")
def engine():
    return TransformersEngine(small_model(), letter_tokenizer(), batch_size=3)


class TestTransformers(EngineContract):
    pass


class TestBatching(EngineContract):
    @pytest.fixture
    def engine(self, engine):
        return BatchingEngine(engine, wait=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_five_pads_do_not_move_a_prompt(family):
    model = small_model(family)
    completions = TransformersEngine(model, letter_tokenizer()).generate(PROMPTS, Sampling(8, seed=0))
    assert gap(model, PROMPTS, completions) < 1e-4


def test_samples_follow_the_distribution_that_is_reported():
    engine = TransformersEngine(small_model(), letter_tokenizer(), batch_size=4000)
    top = (engine.logits([[5, 6]])[0] / 2).topk(3)
    expected = dict(zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True))
    drawn = engine.generate([[5, 6]] * 4000, Sampling(1, temperature=2, top_k=3, seed=0)).padded()
    for token, share in expected.items():
        assert (drawn["tokens"] == token).float().mean() == pytest.approx(share, abs=0.03)
    assert drawn["log_prob"][0, 0] == pytest.approx(
        math.log(expected[drawn["tokens"][0, 0].item()]), abs=1e-5
    )


def test_a_repeated_prompt_and_a_common_start_are_computed_once():
    model, sizes = small_model(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(tuple(ids[0].shape)))
    TransformersEngine(model, letter_tokenizer()).generate(
        [[5, 6, 7, 8]] * 4 + [[5, 6, 7, 9]] * 4, Sampling(1)
    )
    assert sizes == [(1, 3), (2, 1)]


def test_a_history_text_and_tokens_give_the_same_completion(engine):
    text = "User: hi\nAssistant:"
    prompts = [[{"role": "user", "content": "hi"}], text, [VOCABULARY.index(letter) for letter in text]]
    first, *others = engine.generate(prompts, Sampling(5, temperature=0))
    assert others == [first, first]
    assert first.text == "".join(VOCABULARY[token] for token in first.tokens).removesuffix("</s>")


def test_the_padded_mask_comes_from_lengths(engine):
    completions = engine.generate([[5, 6]] * 6, Sampling(6, stop=tuple(range(15)), seed=0))
    lengths = [len(each.tokens) for each in completions]
    assert len(set(lengths)) > 1
    assert completions.padded()["mask"].sum(1).tolist() == lengths


@pytest.mark.parametrize(
    ("prompts", "message"), [("hi", "in a list"), ([[5], []], "1 is empty"), ([[5] * 60], r"60 \+ 8 tokens")]
)
def test_bad_prompts_are_named(engine, prompts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine.generate(prompts, Sampling(8))


def test_weights_of_another_model_are_refused():
    engine = TransformersEngine(small_model(), letter_tokenizer())
    with pytest.raises(ValueError, match="no parameter"):
        engine.load_weights(merged_weights(small_model("gpt2")))
    with pytest.raises(ValueError, match="lack"):
        engine.load_weights(list(merged_weights(small_model()))[1:])


def test_concurrent_requests_share_a_call_and_a_bad_one_fails_alone(engine, monkeypatch):
    batching, calls, real = BatchingEngine(engine, wait=0), [], engine.generate_tokens
    prompts, greedy = [[5], [6], [7], [999]], Sampling(3, temperature=0)
    expected = [each.tokens for each in engine.generate(prompts[:3], greedy)]
    monkeypatch.setattr(engine, "generate_tokens", lambda ids, how: calls.append(len(ids)) or real(ids, how))
    for count in (3, 4):
        with ThreadPoolExecutor(count) as pool, batching._busy:
            answers = [pool.submit(batching.generate, [prompt], greedy) for prompt in prompts[:count]]
            while batching._waiting.qsize() < count:
                threading.Event().wait(0.001)
        assert [answer.result()[0].tokens for answer in answers[:3]] == expected
    assert calls == [3, 4, 1, 1, 1, 1]
    assert isinstance(answers[3].exception(), IndexError)


def test_a_slow_reader_of_weight_files_gets_one_whole_version(tmp_path):
    writer, reader = WeightFiles(tmp_path), WeightFiles(tmp_path)
    with pytest.raises(FileNotFoundError, match="No weights"):
        next(reader.receive())
    for version in range(1, 5):
        writer.send((name, torch.tensor([version])) for name in "ab")
        if version == 1:
            slow = reader.receive()
            next(slow)
    assert next(slow)[1] == 1
    assert (reader.version, dict(reader.receive())) == (4, {"a": 4, "b": 4})
    assert len(list(tmp_path.glob("*.safetensors"))) == 2


def test_a_broadcast_reaches_every_rank():
    sent = {"a": torch.randn(3, 2).T, "b": torch.randn(()).bfloat16()}
    sender = WeightBroadcast("127.0.0.1", size=3, timeout=60)

    def receive(rank):
        channel = WeightBroadcast("127.0.0.1", sender.port, rank=rank, size=3, timeout=60)
        channel.join("127.0.0.1")
        return dict(channel.receive())

    with ThreadPoolExecutor(2) as pool:
        received = pool.map(receive, (1, 2))
        sender.join("127.0.0.1")
        sender.send(sent.items())
        torch.testing.assert_close(list(received), [sent, sent], atol=0, rtol=0)


def test_beam_search_finds_what_that_of_transformers_does():
    model = small_model()
    found = TransformersEngine(model, letter_tokenizer()).beam_search([5, 6], beams=3, max_new_tokens=4)
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "do_sample": False}
    expected = model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, pad_token_id=2, **options)
    assert [(each.tokens + [2] * 4)[:4] for each in found] == expected[:, 2:].tolist()
