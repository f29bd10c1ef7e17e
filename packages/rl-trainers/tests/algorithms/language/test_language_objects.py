"""Models, rows, rewards, tools and peft configs that are given as Python objects."""

import random
import statistics
import time

import pytest
import torch
from colour_task import PROMPTS, ColourTask, learned, logged
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_trainers import RunError, Trainer, main, train

ROWS = [{"prompt": prompt, "answer": colour} for prompt, colour in PROMPTS]
IDS = torch.tensor([[3, 4, 7, 2]])


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return ColourTask(tmp_path_factory.mktemp("colours"))


def loaded(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def right(completion, answer):
    return float(completion.startswith(answer))


async def wrong(completions, answer):
    return [
        each[:4] in ("blue", "gree") and each[:4] != a[:4]
        for each, a in zip(completions, answer, strict=True)
    ]


def online(task, out, /, **changes):
    objects = {"model": loaded(task.model), "task": ROWS, "reward": [right, wrong], "reward_weights": [1, -1]}
    return train(
        "grpo", out=out, quiet=True, **objects | {"lr": 3e-3, "max_new_tokens": 2, "steps": 2} | changes
    )


def test_a_loaded_model_learns_from_rows_and_functions(task, tmp_path):
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    tokenizer = AutoTokenizer.from_pretrained(task.model)
    trainer = online(task, tmp_path, steps=25, peft_config=adapter, tokenizer=tokenizer)
    assert statistics.fmean(trainer.evaluate()) == 1
    parts = zip(*(logged(tmp_path, name) for name in ("return", "reward/right", "reward/wrong")), strict=True)
    assert all(whole == pytest.approx(gain - loss, abs=1e-6) for whole, gain, loss in parts)
    assert "[object:right, object:wrong]" in (tmp_path / "config.yaml").read_text().replace("'", "")
    assert (tmp_path / "model" / "adapter_config.json").exists()
    torch.testing.assert_close(
        loaded(tmp_path / "model")(IDS).logits, trainer.policy()(IDS).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("changes", [{"lora_rank": 0, "kl_coef": 0.1}, {"max_staleness": 1}])
def test_objects_train_as_their_names_and_files_do(task, tmp_path, changes):
    given, named = (
        online(task, tmp_path / "a", **changes),
        online(task, tmp_path / "b", model=task.model, task=task.prompts, **changes),
    )
    torch.testing.assert_close(learned(given), learned(named))


def test_a_run_of_objects_is_exported_without_them_and_resumed_with_them(task, tmp_path):
    settings = {"lora_rank": 0, "kl_coef": 0.1}
    whole, cut = (
        online(task, tmp_path / "whole", steps=4, **settings),
        online(task, tmp_path / "cut", **settings),
    )
    assert main(["export", str(cut.path)]) == 0
    torch.testing.assert_close(loaded(cut.path / "merged").state_dict(), cut.policy().state_dict())
    with pytest.raises(RunError, match=r"model was a Python object.*Trainer.load\(RUN, model="):
        Trainer.load(cut.path)
    resumed = Trainer.load(cut.path, steps=4, model=cut.algorithm.model, task=ROWS, reward=[right, wrong])
    torch.testing.assert_close(learned(resumed.run(quiet=True)), learned(whole), atol=0, rtol=0)


def test_an_adapter_on_a_model_that_was_changed_in_memory_is_saved_merged(task, tmp_path):
    model = loaded(task.model)
    model.model.norm.weight.data *= 2
    trainer = train("sft", model=model, dataset=ROWS, steps=2, out=tmp_path, quiet=True)
    torch.testing.assert_close(loaded(tmp_path / "model")(IDS).logits, trainer.policy()(IDS).logits)
    with pytest.raises(RunError, match="adapter from an earlier run"):
        train("sft", model=model, dataset=ROWS, out=tmp_path / "again")


def test_a_peft_model_trains_its_own_adapter_from_where_it_stands(task, tmp_path):
    model = get_peft_model(loaded(task.model), LoraConfig(r=2, init_lora_weights=False))
    trainer = online(task, tmp_path, model=model, kl_coef=0.1)
    assert trainer.algorithm.model is model
    assert logged(tmp_path, "kl")[0] == 0 < logged(tmp_path, "kl")[1]


@pytest.mark.parametrize(
    "fields", [{"use_dora": True}, {"modules_to_save": ["model.norm"], "use_rslora": True}]
)
def test_other_kinds_of_adapter_reach_an_engine_and_resume(task, tmp_path, fields):
    adapter = LoraConfig(r=2, target_modules=["v_proj"], **fields)
    task.train("grpo", tmp_path, peft_config=adapter, lora_rank=2, lr=0.05, steps=2, max_staleness=1)
    Trainer.load(tmp_path, steps=3).run(quiet=True)
    first, stale, fresh = logged(tmp_path, "log_prob_gap")
    assert max(first, fresh) < 1e-4 < stale


def test_a_bfloat16_model_trains_float32_weights(task, tmp_path):
    for rank in (0, 2):
        trainer = online(
            task, tmp_path / str(rank), model=loaded(task.model, dtype="bfloat16"), lora_rank=rank
        )
        assert {each.dtype for each in learned(trainer).values()} == {torch.float32}


def test_envs_that_overlap_give_the_same_run_however_long_they_take(task, tmp_path):

    class Twice:
        def reset(self, answer):
            self.answer, self.turns = answer, 0

        def step(self, action):
            time.sleep(random.SystemRandom().random() / 50)
            self.turns += 1
            return "my", right(action, self.answer), self.turns == 3, False, {}

    settings = {"environment": Twice, "reward": None, "reward_weights": None, "batch_size": 2}
    first, second = (online(task, tmp_path / name, **settings) for name in "ab")
    assert logged(first.path, "reward/env") == logged(second.path, "reward/env")
    assert logged(first.path, "length") == logged(second.path, "length")
    assert max(logged(first.path, "log_prob_gap")) < 1e-4


def test_a_function_is_a_tool(task, tmp_path):
    def look() -> str:
        """Looks."""

    model = loaded(task.model, max_position_embeddings=200)
    algorithm = online(task, tmp_path, model=model, tools=[look], steps=1).algorithm
    with algorithm.player.opened() as opened:
        assert ([each["name"] for each in opened.tools.schemas], opened.tools.format) == (["look"], "auto")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": object()}, "needs a name or a transformers model"),
        ({"peft_config": LoraConfig(r=4), "lora_rank": 8}, "takes the place of"),
        ({"peft_config": LoraConfig(init_lora_weights="pissa")}, "init_lora_weights='pissa'"),
        ({"peft_config": PromptTuningConfig(num_virtual_tokens=2)}, "is_prompt_learning"),
        ({"peft_config": {"rank": 4}}, "rank"),
        ({"task": {"train": ROWS}}, "one split"),
        ({"reward": [right, 3]}, "reward"),
    ],
)
def test_what_cannot_be_used_is_refused(task, tmp_path, changes, message):
    with pytest.raises(RunError, match=message):
        online(task, tmp_path, **changes)
