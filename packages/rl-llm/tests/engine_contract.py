"""What every engine must do. A subclass supplies the fixture `engine`, loaded with `small_model()`."""

import pytest
import torch
from small_models import plain_log_probs, small_model
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
)

from rl_llm import add_lora, merged_weights
from rl_llm.engines import Sampling, WeightFiles

# Of unequal lengths, with a repeat, a common start and the end-of-text id inside.
PROMPTS = [[5, 2, 6], [5, 2, 6], [5, 2, 9, 9, 9, 4, 4, 7], [5, 8]]


def gap(model, prompts, completions, temperature=1.0):
    """The largest distance between the engine's log-probabilities and the model's own."""
    distances = [
        plain_log_probs(model, prompt + each.tokens, len(prompt), temperature).cpu()
        - torch.tensor(each.log_probs)
        for prompt, each in zip(prompts, completions, strict=True)
    ]
    return torch.cat(distances).abs().max().item()


class EngineContract:
    tolerance = 1e-4
    options = {}  # noqa: RUF012

    def model(self, seed=0):
        return small_model(seed=seed, **self.options)

    def test_log_probs_are_those_of_the_sampled_distribution(self, engine):
        completions = engine.generate(PROMPTS, Sampling(8, temperature=0.7, seed=0))
        assert gap(self.model(), PROMPTS, completions, 0.7) < self.tolerance

    def test_a_seed_repeats_and_samples_of_a_prompt_differ(self, engine):
        first, again, other = (engine.generate([[5, 6]] * 8, Sampling(6, seed=seed)) for seed in (1, 1, 2))
        assert (
            [each.tokens for each in first]
            == [each.tokens for each in again]
            != [each.tokens for each in other]
        )
        assert len({tuple(each.tokens) for each in first}) > 1

    def test_a_stop_token_ends_a_completion_and_is_part_of_it(self, engine):
        (free,) = engine.generate([[5, 6]], Sampling(6, temperature=0, stop=()))
        (stopped,) = engine.generate([[5, 6]], Sampling(6, temperature=0, stop=(free.tokens[2],)))
        assert (len(free.tokens), free.truncated, stopped.truncated) == (6, True, False)
        assert stopped.tokens == free.tokens[: free.tokens.index(free.tokens[2]) + 1]

    @pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-3}])
    def test_a_single_candidate_has_probability_one(self, engine, cut):
        (greedy,), (only,) = (
            engine.generate([[5, 6]], Sampling(4, **each)) for each in ({"temperature": 0}, cut)
        )
        assert only.tokens == greedy.tokens
        assert only.log_probs == pytest.approx([0] * len(only.tokens), abs=1e-5)

    def test_min_p_and_the_repetition_penalty_are_those_of_transformers(self, engine):
        model, sampling = self.model(), Sampling(5, 0.8, min_p=0.2, repetition_penalty=1.7, stop=(), seed=0)
        steps = [RepetitionPenaltyLogitsProcessor(1.7), TemperatureLogitsWarper(0.8), MinPLogitsWarper(0.2)]
        for prompt, completion in zip(PROMPTS, engine.generate(PROMPTS, sampling), strict=True):
            for place, (token, found) in enumerate(zip(completion.tokens, completion.log_probs, strict=True)):
                ids = torch.tensor([prompt + completion.tokens[:place]])
                logits = LogitsProcessorList(steps)(ids, model(ids).logits[:, -1])
                assert found == pytest.approx(logits.log_softmax(-1)[0, token].item(), abs=self.tolerance)

    def test_no_stop_token_comes_before_the_least_length(self, engine):
        sampling = Sampling(9, stop=tuple(range(25)), min_new_tokens=3, seed=0)
        assert min(len(each.tokens) for each in engine.generate([[5, 6]] * 8, sampling)) == 4

    def test_a_stop_string_ends_a_completion_and_is_part_of_it(self, engine):
        frees = engine.generate([[5, 6]] * 8, Sampling(8, stop=(), seeds=tuple(range(8))))
        seed, free = next((n, each) for n, each in enumerate(frees) if len(each.text) == 8)
        string = free.text[2:5]
        (stopped,) = engine.generate([[5, 6]], Sampling(8, stop=(), stop_strings=(string,), seeds=(seed,)))
        assert (stopped.text, stopped.truncated) == (free.text[: free.text.index(string) + 3], False)

    def test_with_a_seed_each_a_completion_does_not_depend_on_the_other_prompts(self, engine):
        together = engine.generate(PROMPTS, Sampling(6, seeds=(1, 2, 3, 4)))
        alone = [engine.generate([each], Sampling(6, seeds=(n,)))[0] for n, each in enumerate(PROMPTS, 1)]
        assert [each.tokens for each in together] == [each.tokens for each in alone]
        assert together[0].tokens != together[1].tokens

    def test_scores_and_logits(self, engine):
        model, ends = self.model(), [[7, 2], [4], [3, 3, 3], [9, 2, 9]]
        for prompt, end, found in zip(PROMPTS, ends, engine.score(PROMPTS, ends), strict=True):
            expected = plain_log_probs(model, prompt + end, len(prompt))
            assert found == pytest.approx(expected.tolist(), abs=self.tolerance)
        expected = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS])
        torch.testing.assert_close(
            engine.logits(PROMPTS), expected.log_softmax(-1), atol=self.tolerance, rtol=0
        )

    @pytest.mark.parametrize("lora", [False, True])
    def test_new_weights_replace_a_cached_prompt(self, engine, lora, tmp_path):
        changed = add_lora(self.model(), 4) if lora else self.model(seed=1)
        for name, parameter in changed.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(parameter, std=0.2)
        # Longer than a block of vLLM's prefix cache, where the context allows.
        prompts = [torch.randint(3, 30, (min(engine.max_length - 8, 300),)).tolist()] * 2
        sampling = Sampling(8, stop=(), seed=0)
        assert gap(changed, prompts, engine.generate(prompts, sampling)) > 0.5
        try:
            files = WeightFiles(tmp_path)
            files.send(merged_weights(changed))
            engine.load_weights(files.receive())
            assert gap(changed, prompts, engine.generate(prompts, sampling)) < self.tolerance
        finally:
            engine.load_weights(merged_weights(self.model()))
