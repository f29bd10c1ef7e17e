"""kto, distill, and the other losses of dpo."""

import statistics

import pytest
import torch
from colour_task import OTHER, PROMPTS, ColourTask, logged
from transformers import AutoTokenizer

from rl_trainers import RunError, Trainer


@pytest.fixture
def task(tmp_path):
    return ColourTask(tmp_path / "task")


def measured_on(task):
    return {"task": task.prompts, "reward": task.reward(), "max_new_tokens": 2}


@pytest.mark.parametrize("loss", ["ipo", "simpo", "orpo"])
def test_each_loss_of_dpo_learns_the_preference(task, tmp_path, loss):
    trainer = task.train("dpo", tmp_path / "run", steps=50, loss=loss)
    assert statistics.fmean(trainer.evaluate()) == 1
    assert logged(trainer.path, "preference_loss")[-1] < 0.8 * logged(trainer.path, "preference_loss")[0]


@pytest.mark.parametrize("words", [(True, False), ("TRUE", " false"), (1, 0)])
def test_kto_learns_from_single_labels(task, tmp_path, words):
    replies = [(p, reply, word) for p, c in PROMPTS for reply, word in zip((c, OTHER[c]), words, strict=True)]
    rows = [{"prompt": p, "completion": reply, "label": word} for p, reply, word in replies]
    trainer = task.train("kto", tmp_path / "run", steps=50, dataset=task.write("labelled", rows), beta=0.5)
    assert logged(trainer.path, "preference_loss")[0] == 0.5
    assert statistics.fmean(trainer.evaluate()) > 0.9


@pytest.mark.parametrize("data", ["own samples", "own samples, no reward", "dataset"])
def test_a_student_learns_what_its_teacher_knows(task, tmp_path, data):
    teacher = task.train("sft", tmp_path / "teacher", steps=60, lora_rank=0).path / "model"
    # The dataset's replies are wrong, so only the teacher can give the right ones.
    wrong = task.write("wrong", [{"prompt": p, "completion": OTHER[c]} for p, c in PROMPTS])
    settings = {"own samples": measured_on(task), "dataset": measured_on(task) | {"dataset": wrong}}
    trainer = task.create("distill", tmp_path / "run", steps=60, teacher=teacher, **settings.get(data, {}))
    before = statistics.fmean(trainer.evaluate())
    after = statistics.fmean(Trainer.load(trainer.run(quiet=True).path).evaluate())
    assert after > 0.8 if data in settings else before < 2 * after < 0
    assert not any("teacher" in name for name in trainer.algorithm.snapshot()["weights"])


def test_a_teacher_that_equals_the_student_teaches_nothing(task, tmp_path):
    trainer = task.train("distill", tmp_path / "run", steps=1, teacher=task.model)
    torch.testing.assert_close(logged(trainer.path, "divergence"), [0.0], atol=1e-6, rtol=0)


def test_a_teacher_with_other_ids_is_refused(task, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(task.teacher)
    tokenizer.add_tokens("red")
    tokenizer.save_pretrained(task.teacher)
    with pytest.raises(RunError, match="another tokenizer"):
        task.create("distill", tmp_path / "run")


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [
        ("dpo", {"loss": "ipo", "label_smoothing": 0.1}, "no label_smoothing"),
        ("dpo", {"margin": 1}, "belongs to the loss simpo"),
        ("dpo", {"loss": "orpo", "reference_every": 5}, "needs a loss that has a reference"),
        (
            "kto",
            {"dataset": [{"prompt": "a", "completion": "blue", "label": "maybe"}]},
            "row 1.*true or false",
        ),
        ("kto", {"dataset": [{"prompt": "a", "completion": "blue"}]}, "need 'label'"),
        ("distill", {"epochs": 2}, "epochs has no use without a dataset"),
        ("distill", {"dataset": "rows.jsonl", "top_k": 3}, "top_k has no use with a dataset"),
        ("distill", {"task": None}, "Give prompts"),
    ],
)
def test_what_has_no_use_is_refused(task, tmp_path, algorithm, settings, cause):
    with pytest.raises(RunError, match=cause):
        task.create(algorithm, tmp_path / "run", **settings)
