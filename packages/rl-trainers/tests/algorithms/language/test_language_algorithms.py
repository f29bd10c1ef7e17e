import json
import statistics

import pytest
import torch
from colour_task import COLOURS, ColourTask, learned, logged
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_llm.tasks import RewardModel
from rl_trainers import RunError, Trainer
from rl_trainers.cli import main

ONLINE = ["grpo", "token-ppo", "expert-iteration"]
ALGORITHMS = [*ONLINE, "sft", "dpo", "reward-model", "ilql"]
# Plain descent, under which the weights show the gradient's size as well as its sign.
SGD = {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": None, "lora_rank": 0, "steps": 1}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return ColourTask(tmp_path_factory.mktemp("colours"))


def answer(folder, loader=AutoModelForCausalLM):
    """The first word of the replies about the sky and the grass, by transformers alone."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(["my a sky ?", "my a grass ?"], return_tensors="pt")["input_ids"]
    return tokenizer.convert_ids_to_tokens(loader.from_pretrained(folder)(ids).logits[:, -1].argmax(-1))


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        *((name, {}) for name in ALGORITHMS if name != "sft"),
        *(("grpo", {"loss": name, "epochs": 2}) for name in ("dapo", "cispo", "gspo", "dr-grpo", "rloo")),
        ("grpo", {"max_staleness": 2, "precision": "bfloat16", "gradient_checkpointing": True}),
        ("dpo", {"lora_rank": 0}),
    ],
)
def test_each_algorithm_learns_held_out_prompts(task, tmp_path, algorithm, changes):
    trainer = task.create(algorithm, tmp_path, steps=60 if algorithm == "ilql" else 25, **changes)
    assert statistics.fmean(trainer.evaluate()) < 0.9
    assert statistics.fmean(trainer.run(quiet=True).evaluate()) == 1


@pytest.mark.parametrize("changes", [{"lora_rank": 0}, {"kl_coef": 0.1}, {"minor_beta": 0.1}])
def test_sft_saves_an_ordinary_folder_that_answers(task, tmp_path, changes):
    trainer = task.create("sft", tmp_path, steps=30, **changes)
    before = statistics.fmean(trainer.evaluate())
    assert statistics.fmean(trainer.run(quiet=True).evaluate()) > before + 1
    loader = AutoModelForCausalLM if "lora_rank" in changes else AutoPeftModelForCausalLM
    assert answer(tmp_path / "model", loader) == ["blue", "green"]


def test_training_goes_on_from_an_adapter_and_keeps_what_it_learned(task, tmp_path):
    task.train("sft", tmp_path / "sft", steps=30)
    task.train(
        "grpo", tmp_path / "grpo", model=str(tmp_path / "sft/model"), steps=1, lr=1e-9, max_staleness=1
    )
    assert answer(tmp_path / "grpo/model") == ["blue", "green"]
    assert logged(tmp_path / "grpo", "log_prob_gap")[0] < 1e-4


@pytest.mark.parametrize(("beta", "words"), [(8, ["blue", "green"]), (0, ["green", "blue"])])
def test_ilql_saves_a_model_that_beats_its_data_unless_it_only_imitates(task, tmp_path, beta, words):
    trainer = task.train("ilql", tmp_path, steps=60, beta=beta, task=None, reward=None)
    assert answer(tmp_path / "model") == words
    assert statistics.fmean(trainer.evaluate()) > -0.05


def test_a_task_supplies_examples_and_the_measure(task, tmp_path):
    own = {"dataset": None, "task": task.prompts, "reward": task.reward(), "max_new_tokens": 2}
    trainer = task.create("sft", tmp_path, steps=25, **own)
    assert statistics.fmean(trainer.evaluate()) < 0.5
    assert statistics.fmean(trainer.run(quiet=True).evaluate()) == 1
    pairs = task.create("dpo", tmp_path / "dpo", **own).algorithm.examples
    assert {(chosen.tokens[-2], rejected.tokens[-2]) for chosen, rejected in pairs} == {(9, 10), (10, 9)}


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_a_saved_reward_model_scores_as_it_did_in_training(task, tmp_path, lora_rank):
    algorithm = task.train("reward-model", tmp_path, steps=5, lora_rank=lora_rank).algorithm
    talks = [
        [{"role": "user", "content": "a sky"}, {"role": "assistant", "content": c}] for c in ("blue", "my a")
    ]
    expected = algorithm.scores(algorithm.collate([[algorithm.chat.encode(talk) for talk in talks]]))
    assert RewardModel(str(tmp_path / "model"))(["", ""], talks) == pytest.approx(
        expected[0].tolist(), abs=1e-4
    )


@pytest.mark.parametrize("loss", ["grpo", "dapo"])
def test_skipping_and_sharing_prompts_leave_the_gradient_unchanged(task, tmp_path, monkeypatch, loss):
    settings = {"loss": loss, "resample_rounds": 0, **SGD}
    quick = task.train("grpo", tmp_path / "quick", **settings)
    monkeypatch.setattr("rl_llm.scoring.shares_prefixes", lambda *_: False)
    plain = task.train("grpo", tmp_path / "plain", skip_no_signal=False, **settings)
    assert logged(quick.path, "trained_share")[0] < logged(plain.path, "trained_share")[0] == 1
    assert logged(plain.path, "grad_norm")[0] > 0.1
    torch.testing.assert_close(learned(quick), learned(plain))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_micro_batches_leave_the_gradient_unchanged(task, tmp_path, algorithm):
    sizes = {"batch_size": 8, **({"samples": 4} if algorithm in ONLINE else {})}
    whole, split = (
        task.train(algorithm, tmp_path / str(n), micro_batch_tokens=n, **SGD, **sizes) for n in (999, 9)
    )
    assert logged(whole.path, "grad_norm")[0] > 0.01
    torch.testing.assert_close(learned(split), learned(whole), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        ("grpo", {"kl_coef": 0.1, "kl_target": 50, "kl_horizon": 64, "minibatches": 2, "lora_rank": 0}),
        ("token-ppo", {"lr_warmup_steps": 3, "accumulate": 3}),
        ("ilql", {"lr_decay_steps": 3}),
    ],
)
def test_a_resumed_run_has_the_same_bits(task, tmp_path, algorithm, changes):
    whole = task.train(algorithm, tmp_path / "whole", steps=4, **changes)
    task.train(algorithm, tmp_path / "cut", steps=2, **changes)
    resumed = Trainer.load(tmp_path / "cut", steps=4).run(quiet=True)
    torch.testing.assert_close(learned(resumed), learned(whole), atol=0, rtol=0)
    if "kl_target" in changes:
        assert logged(resumed.path, "kl_coef") == pytest.approx([0.1, 0.08, 0.064, 0.0512])


def test_a_lora_checkpoint_holds_only_the_adapter(task, tmp_path):
    assert all("lora_" in name for name in learned(task.create("sft", tmp_path)))


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_reference_stays_the_model_as_it_was_loaded(task, tmp_path, lora_rank):
    trainer = task.create("sft", tmp_path, steps=3, lora_rank=lora_rank)
    algorithm = trainer.algorithm
    batch = algorithm.collate(algorithm.held_out)
    before = algorithm.log_probs(batch)
    trainer.run(quiet=True)
    torch.testing.assert_close(algorithm.reference_log_probs(batch), before)
    assert (algorithm.log_probs(batch) - before).abs().max() > 0.05


def test_engine_policy_and_reference_share_the_temperature(task, tmp_path):
    trainer = task.create("grpo", tmp_path, temperature=0.5, lora_rank=2, max_new_tokens=1)
    algorithm, logits = trainer.algorithm, torch.tensor([2.0, 0.0] + [-torch.inf] * 9)
    algorithm.model.lm_head.register_forward_hook(lambda _, __, output: logits.expand_as(output))
    source = algorithm.source()
    rows = next(source.advance()).reshape(-1)
    source.close()
    likelier = rows["mask"] & (rows["tokens"] == 0)
    for scores in (rows["log_prob"], algorithm.log_probs(rows), algorithm.reference_log_probs(rows)):
        assert scores[likelier].mean().item() == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize("cut", [{"top_k": 4}, {"top_p": 0.7}])
def test_the_first_ratio_is_one_under_top_k_and_top_p(task, tmp_path, cut):
    task.train("grpo", tmp_path, steps=1, clip_low=0, clip_high=0, **cut)
    assert logged(tmp_path, "log_prob_gap")[0] > 0.1
    assert logged(tmp_path, "clip_fraction") == [0]


@pytest.mark.parametrize(("bound", "ages"), [(0, [0] * 6), (1, [0, 1, 1, 1, 1, 1]), (2, [0, 1, 2, 1, 2, 1])])
def test_staleness_is_bounded_and_shows_in_the_gap(task, tmp_path, bound, ages):
    task.train("grpo", tmp_path, steps=6, max_staleness=bound)
    assert logged(tmp_path, "staleness") == ages
    assert [gap > 1e-4 for gap in logged(tmp_path, "log_prob_gap")] == [age > 0 for age in ages]


def test_failed_rewards_are_reported_and_never_scored_as_zero(task, tmp_path, caplog):
    task.train("grpo", tmp_path, reward=task.reward("flaky"), steps=1)
    assert "the judge is down" in caplog.text
    assert logged(tmp_path, "missing_rewards")[0] > 0.1
    assert (logged(tmp_path, "return"), logged(tmp_path, "grad_norm")) == ([1], [0])
    assert logged(tmp_path, "log_prob_gap")[0] < 1e-4


def test_truncated_episodes_can_be_left_out(task, tmp_path):
    task.train("token-ppo", tmp_path, steps=1, drop_truncated=True)
    assert 0 < logged(tmp_path, "trained_share")[0] == 1 - logged(tmp_path, "truncated")[0] < 1


def test_only_sampled_tokens_of_a_second_turn_are_learned_from(task, tmp_path):
    task.train("token-ppo", tmp_path, steps=2, rethink=1, rethink_prompt="my my")
    assert 2 < logged(tmp_path, "length")[0] <= 4
    assert max(logged(tmp_path, "log_prob_gap")) < 1e-4


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        ("grpo", {"max_length": 5}, r"prompts.jsonl, line \d+: The prompt has 4 tokens"),
        ("sft", {"max_length": 5}, "prompts.jsonl, line 1: Found 6 tokens"),
        ("grpo", {"samples": 1}, "at least 2"),
        ("grpo", {"env": "CartPole-v1"}, "--task env:ID"),
        ("grpo", {"kl_target": 1}, "needs a kl_coef"),
        ("grpo", {"lora_modules": ["nothing"]}, "nothing"),
        ("dpo", {"dataset": None}, "--dataset FILE"),
    ],
)
def test_mistakes_are_named_before_a_run_folder_is_made(task, tmp_path, algorithm, changes, message):
    with pytest.raises(RunError, match=message):
        task.create(algorithm, tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_data_and_rewards_that_cannot_teach_stop_the_run(task, tmp_path):
    wordy = task.write("wordy", [{"prompt": "sky", "answer": "blue " * 40}])
    with pytest.raises(RunError, match="solution have 43 tokens"):
        task.create("sft", tmp_path, dataset=None, task=wordy, reward="exact", max_new_tokens=2)
    with pytest.raises(RunError, match="no finite `reward`"):
        task.create("ilql", tmp_path, dataset=task.prompts)
    with pytest.raises(RunError, match="No episode of 10 batches got a reward.*the judge is down"):  # noqa: RUF043
        task.train("token-ppo", tmp_path, reward=task.reward("broken"), batch_size=1)


def test_the_command_line_trains_and_evaluates(task, tmp_path, capsys):
    names = ["--model", task.model, "--task", task.prompts, "--reward", task.reward("constant")]
    others = ["--steps", "1", "--max-new-tokens", "2", "--system-prompt", "my: a", "--out", str(tmp_path)]
    assert main(["train", "grpo", *names, *others]) == 0
    assert main(["eval", str(tmp_path)]) == 0
    assert "Mean return 1.00 over 6 episodes" in capsys.readouterr().out
    assert main(["train", "grpo", "--model", task.model]) == 1
    assert "grpo needs --task" in capsys.readouterr().err


def test_a_run_is_evaluated_from_another_folder_and_shows_its_replies(task, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(task.folder)
    task.train("grpo", tmp_path, model="model", task="prompts.jsonl", reward="rewards.py:first_word", steps=8)
    monkeypatch.chdir(tmp_path)
    assert main(["eval", ".", "--replies", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [reply["reward"] for reply in result["replies"]] == result["returns"]
    for reply in result["replies"]:
        asked, said = (message["content"].split() for message in reply["messages"])
        assert (reply["reward"] == 1) == (said[:1] == [COLOURS[asked[-1]]])
    assert main(["eval", ".", "--replies"]) == 0
    assert capsys.readouterr().out.count("\nassistant: ") == 6


def test_resuming_a_finished_run_writes_the_model_that_a_kill_kept_it_from(task, tmp_path):
    task.train("sft", tmp_path, steps=1)
    weights = (tmp_path / "model" / "adapter_model.safetensors").read_bytes()
    (tmp_path / "model").rename(tmp_path / ".model.partial")
    assert main(["resume", str(tmp_path)]) == 0
    assert (tmp_path / "model" / "adapter_model.safetensors").read_bytes() == weights
    assert not (tmp_path / ".model.partial").exists()
