"""Logged completions, epochs, packing, overlong rows, resampling, a moving reference, export and old runs."""

import json
import shutil

import pytest
import torch
from colour_task import ColourTask, learned, logged
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rl_trainers import Callback, RunError, Trainer, main
from rl_trainers.reporting import loggers
from rl_trainers.reporting.services import SERVICES

SGD = {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": None, "lora_rank": 0, "held_out": 0}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return ColourTask(tmp_path_factory.mktemp("colours"))


class Batches(Callback):
    def __init__(self):
        self.seen = []

    def on_update(self, trainer, batch, metrics):
        self.seen.append(batch)


def batches(trainer):
    trainer.run(quiet=True, callbacks=[watch := Batches()])
    return watch.seen


def completions(run):
    return [json.loads(line) for line in (run / "completions.jsonl").read_text().splitlines()]


def test_completions_are_written_once_with_each_reward(task, tmp_path):
    rewards = {"reward": [task.reward(), task.reward("constant")], "reward_weights": [1, 0.5]}
    task.train("grpo", tmp_path, steps=2, log_completions=3, **rewards)
    with (tmp_path / "completions.jsonl").open("a") as file:  # as a killed run leaves it
        file.write('{"format": 1, "steps": 3}\n{"format": 1, "st')
    Trainer.load(tmp_path, steps=3).run(quiet=True)
    rows = completions(tmp_path)
    assert [row["steps"] for row in rows] == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert all(row["reward"] == row["reward/first_word"] + 0.5 * row["reward/constant"] for row in rows)
    assert all(row["prompt"].endswith(("sky", "grass")) for row in rows)


def test_a_logger_gets_a_table_without_formulas(task, tmp_path, monkeypatch):
    tables = []

    class Service:
        id = "id"
        __init__ = log = close = lambda *_: None

        def log_table(self, columns, rows, step):
            tables.append((step, [dict(zip(columns, row, strict=True)) for row in rows]))

    monkeypatch.setitem(SERVICES, "wandb", Service)
    monkeypatch.setattr(loggers, "require", lambda *packages: None)
    rows = [{"prompt": prompt, "answer": "blue"} for prompt in ("=SUM(A1)", "-5")]
    task.train("grpo", tmp_path, task=rows, steps=1, batch_size=2, samples=2, loggers=["wandb"])
    [(step, table)] = tables
    assert (step, {row["prompt"] for row in table}) == (1, {"'=SUM(A1)", "-5"})
    assert {row["prompt"] for row in completions(tmp_path)} == {"=SUM(A1)", "-5"}


def test_a_run_that_scored_nothing_fails_also_if_it_was_resumed(task, tmp_path):
    task.create("grpo", tmp_path, reward=task.reward("broken"), steps=3, batch_size=1).run(2, quiet=True)
    with pytest.raises(RunError, match=r"No episode of 3 batches.*the judge is down"):
        Trainer.load(tmp_path).run(quiet=True)


def test_a_batch_of_envs_that_all_fail_to_start_is_survived(task, tmp_path):
    resets = []

    class Late:
        def reset(self):
            resets.append(1)
            assert len(resets) > 2

        def step(self, action):
            return "", len(action), True, {}

    task.train("token-ppo", tmp_path, environment=Late, steps=2, batch_size=1, samples=2)
    assert logged(tmp_path, "missing_rewards") == [1, 0]


def test_repeated_flags_add_to_lists_and_are_otherwise_named(task, tmp_path, caplog):
    flags = ["--model", task.model, "--task", task.prompts, "--out", str(tmp_path), "--max-new-tokens", "2"]
    flags += [
        "--reward",
        task.reward(),
        "exact",
        "--reward",
        task.reward("constant"),
        "--steps",
        "9",
        "--steps",
        "0",
    ]
    assert (
        main(["train", "grpo", *flags, "--stop-strings", "a, b", "[/x]", "--reward-weights", "1", "-1", "2"])
        == 0
    )
    config = Trainer.load(tmp_path).config
    assert config.reward == (task.reward(), "exact", task.reward("constant"))
    assert (config.stop_strings, config.reward_weights, config.steps) == (("a, b", "[/x]"), (1, -1, 2), 0)
    assert "--steps is given 2 times" in caplog.text


def test_sampling_settings_reach_the_engine(task, tmp_path):
    settings = {"max_new_tokens": 6, "min_new_tokens": 2, "stop_strings": ["blue"], "min_p": 0.3, "steps": 1}
    [batch] = batches(task.create("grpo", tmp_path, repetition_penalty=1.2, **settings))
    replies = [(row["tokens"][row["mask"]].tolist(), row["truncated"]) for row in batch.reshape(-1)]
    assert min(len(ids) for ids, _ in replies) == 3
    assert not any(9 in ids[2:-1] for ids, _ in replies)
    assert {bool(cut) for ids, cut in replies if ids[-1] == 9} == {False}
    assert logged(tmp_path, "log_prob_gap")[0] > 0.01


def test_dapo_draws_prompts_in_place_of_groups_without_signal(task, tmp_path):
    def grass_only(prompt, completion):
        return len(completion) * ("grass" in prompt)

    def signal(name, **changes):
        [batch] = batches(task.create("grpo", tmp_path / name, reward=grass_only, steps=1, **changes))
        return (batch["reward"].std(-1) > 0).sum()

    assert signal("dapo", loss="dapo") == 8 > signal("plain")
    assert logged(tmp_path / "dapo", "extra_prompts")[0] >= 8 - signal("off", loss="dapo", resample_rounds=0)


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_the_reference_is_renewed_and_resumes(task, tmp_path, lora_rank):
    settings = {"kl_coef": 0.1, "reference_every": 2, "lora_rank": lora_rank}
    whole = task.train("grpo", tmp_path / "whole", steps=5, **settings)
    assert [kl > 1e-7 for kl in logged(whole.path, "kl")] == [False, True, False, True, False]
    task.train("grpo", tmp_path / "cut", steps=3, **settings)
    resumed = Trainer.load(tmp_path / "cut", steps=5).run(quiet=True)
    torch.testing.assert_close(learned(resumed), learned(whole), atol=0, rtol=0)
    with pytest.raises(RunError, match="needs a loss that has a reference"):
        task.create("grpo", tmp_path / "none", reference_every=2)


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_epochs_become_steps(task, tmp_path, algorithm):
    task.train(algorithm, tmp_path, epochs=1.5, held_out=0, batch_size=16)
    assert logged(tmp_path, "epoch") == [0.5, 1, 1.5]
    assert Trainer.load(tmp_path, steps=4).run(quiet=True).steps == 4
    with pytest.raises(RunError, match="Give one"):
        task.create(algorithm, tmp_path / "both", epochs=1, steps=5)


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
@pytest.mark.parametrize(
    ("overlong", "lengths", "said"),
    [("cut", [4, 6], "1 were cut, and 1 skipped"), ("skip", [4], "were skipped")],
)
def test_overlong_rows_are_cut_or_skipped_and_counted(
    task, tmp_path, caplog, algorithm, overlong, lengths, said
):
    texts = [("sky", "blue"), ("sky", "blue " * 9), ("my " * 9, "blue")]
    rows = [{"prompt": p, "completion": c, "chosen": c, "rejected": "green"} for p, c in texts]
    trainer = task.train(algorithm, tmp_path, dataset=rows, max_length=6, overlong=overlong, steps=1)
    assert [len(each[0].tokens) for each in trainer.algorithm.examples] == lengths
    assert "2 of 3 rows have more than 6 tokens" in caplog.text
    assert said in caplog.text


def test_packed_rows_do_not_see_each_other(task, tmp_path):
    rows = [{"prompt": "my " * count + "sky", "completion": "blue"} for count in (0, 1, 2, 3, 4, 5)]
    settings = {"dataset": rows, "epochs": 1, "max_length": 13, **SGD}
    packing = task.train("sft", tmp_path / "packed", packing=True, batch_size=3, **settings)
    assert [sum(len(each.tokens) for each in pack) for pack in packing.algorithm.examples] == [13] * 3
    torch.testing.assert_close(
        learned(packing), learned(task.train("sft", tmp_path / "plain", batch_size=6, **settings))
    )


def test_a_text_file_is_learned_in_pieces(task, tmp_path):
    (tmp_path / "book.txt").write_text("the sky blue the grass green " * 20)
    trainer = task.train("sft", tmp_path / "run", dataset=tmp_path / "book.txt", steps=10, **SGD)
    assert sum(sum(each.mask) for (each,) in trainer.algorithm.examples) == 120
    assert logged(trainer.path, "sft_loss")[-1] < logged(trainer.path, "sft_loss")[0] / 2


def test_export_writes_a_merged_model_of_the_last_checkpoint(task, tmp_path, capsys):
    run, data = tmp_path / "run", shutil.copy(task.prompts, tmp_path / "rows.jsonl")
    task.train("sft", run, dataset=data, steps=1)
    shutil.copytree(run / "model", tmp_path / "older")
    expected = Trainer.load(run, steps=3).run(quiet=True).policy().state_dict()
    data.rename(tmp_path / "gone")
    assert main(["export", str(run), "--out", str(tmp_path / "half"), "--dtype", "bfloat16"]) == 0
    assert {each.dtype for each in load_file(tmp_path / "half/model.safetensors").values()} == {
        torch.bfloat16
    }
    assert main(["export", str(run), "--out", str(tmp_path / "half")]) == 1
    assert "new or empty folder" in capsys.readouterr().err

    (tmp_path / "gone").rename(data)
    shutil.copytree(tmp_path / "older", run / "model", dirs_exist_ok=True)  # as after a kill
    assert main(["export", str(run)]) == 0
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(run / "merged").state_dict(), expected)


def test_a_config_of_release_0_1_keeps_its_meaning(task, tmp_path):
    rows = task.write("pictures", [{"prompt": "sky", "answer": "blue", "image": "sky.png"}])
    old = {"format": 1, "algorithm": "grpo", "loss": "dapo", "tool_format": "json", "lora_modules": []}
    (tmp_path / "config.yaml").write_text(json.dumps(old | task.settings("grpo", task=rows)))
    config = Trainer.load(tmp_path).config
    assert (config.prompt_format, config.tool_format, config.lora_modules) == (
        "chat",
        "json",
        ("all-linear",),
    )
    assert (config.resample_rounds, config.overlap_turns) == (0, False)
