"""Against TRL itself and a real `datasets.Dataset`: `nox -s templates`."""

import json
import re
from pathlib import Path

import pytest
import torch
from colour_task import PROMPTS, ColourTask, logged

import rl_trainers
from rl_llm import load_model, load_tokenizer, token_divergences

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("chats", [False, True])
def test_a_reward_gets_what_trl_gives_it(tmp_path, chats):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    task, calls = ColourTask(tmp_path), []
    prompts = [[{"role": "user", "content": text}] if chats else text for text, _ in PROMPTS[:2]]
    rows = Dataset.from_dict({"prompt": prompts, "answer": ["blue", None], "tags": [{"a": 1}, {"b": 2}]})

    def spy(**arguments):
        calls.append(arguments)
        return [0.0, 1.0] * 2

    config = GRPOConfig(
        tmp_path / "theirs",
        max_steps=1,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=3,
        generation_kwargs={"top_k": 1},
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    GRPOTrainer(task.model, spy, config, train_dataset=rows).train()
    sizes = {"steps": 1, "batch_size": 2, "samples": 2, "max_new_tokens": 3, "top_k": 1}
    style = {"reward_style": "trl", "prompt_format": "text"}
    rl_trainers.train(
        "grpo", model=task.model, task=rows, reward=spy, out=tmp_path / "ours", **sizes, **style
    )
    theirs, ours = calls
    assert ours.keys() == theirs.keys()
    assert type(ours["trainer_state"]) is type(theirs["trainer_state"])
    lists = [name for name, value in ours.items() if isinstance(value, list)]
    episodes = [sorted(map(json.dumps, zip(*map(each.get, lists), strict=True))) for each in calls]
    assert episodes[0] == episodes[1]


def test_trls_own_rewards_run_unchanged(tmp_path):
    from trl import rewards

    rows = [{"prompt": [{"role": "user", "content": text}], "solution": "$5$"} for text, _ in PROMPTS]
    made = [rewards.get_soft_overlong_punishment(4, 2), rewards.get_repetition_penalty_reward(1)]
    given = ["trl.rewards:think_format_reward", rewards.accuracy_reward, *made]
    settings = {"task": rows, "reward": given, "reward_style": "trl", "max_new_tokens": 4, "batch_size": 2}
    run = ColourTask(tmp_path).train("grpo", tmp_path / "run", steps=1, **settings).path
    assert logged(run, "missing_rewards") == logged(run, "reward/think_format_reward") == [0]
    assert logged(run, "reward/accuracy_reward") == [0]
    assert all(logged(run, f"reward/{each.__name__}")[0] < 0 for each in made)


@pytest.mark.parametrize("side", [1, 2], ids=["theirs", "ours"])
def test_the_two_scripts_of_the_manual_run(tmp_path, monkeypatch, side):
    page = Path(__file__).parents[5] / "docs" / "coming-from-trl.md"
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    script = (blocks[0] + blocks[side]).replace(
        "HuggingFaceTB/SmolLM2-135M-Instruct", ColourTask(tmp_path).model
    )
    monkeypatch.chdir(tmp_path)
    exec(script, {})
    assert list(tmp_path.glob("runs/*/*/adapter_model.safetensors"))


PAIRS = [{"prompt": p, "chosen": f" {c} {c}", "rejected": " the"} for p, c in PROMPTS[:4]]
LABELLED = [{"prompt": p, "completion": f" {c}", "label": n > 0} for n, (p, c) in enumerate(PROMPTS[:4])]


def moved(task, model):
    """How far one step has moved the weights."""
    start = dict(load_model(task.model).named_parameters())
    return torch.cat([(each - start[name]).flatten() for name, each in model.named_parameters()]).detach()


def their_step(task, kind, rows, **settings):
    import trl
    from datasets import Dataset
    from trl.experimental import cpo, orpo

    module = {"CPO": cpo, "ORPO": orpo}.get(kind, trl)
    settings |= {"max_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 0.1, "optim": "sgd"}
    settings |= {
        "max_grad_norm": 0,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    words = load_tokenizer(task.model)
    words.pad_token = "<unk>"
    config = getattr(module, f"{kind}Config")(task.folder / "theirs", max_length=32, **settings)
    trainer = getattr(module, f"{kind}Trainer")(
        load_model(task.model), args=config, train_dataset=Dataset.from_list(rows), processing_class=words
    )
    trainer.train()
    return moved(task, trainer.model)


def our_step(task, algorithm, rows, out, **settings):
    settings |= {"steps": 1, "batch_size": 4, "lr": 0.1, "optimizer": "sgd", "max_grad_norm": None}
    trainer = task.train(algorithm, out, dataset=rows, lora_rank=0, prompt_format="text", **settings)
    return moved(task, trainer.algorithm.model)


def alike(ours, theirs):
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_ipo_simpo_and_kto_take_the_step_that_trl_takes(tmp_path):
    task = ColourTask(tmp_path)
    ours = our_step(task, "dpo", PAIRS, tmp_path / "ipo", loss="ipo")
    alike(ours, their_step(task, "DPO", PAIRS, loss_type=["ipo"]))
    same = {"beta": 2.0, "label_smoothing": 0.1}
    ours = our_step(task, "dpo", PAIRS, tmp_path / "simpo", loss="simpo", margin=0.7, **same)
    alike(ours, their_step(task, "CPO", PAIRS, loss_type="simpo", cpo_alpha=0, simpo_gamma=0.7, **same))
    same = {"desirable_weight": 0.7, "undesirable_weight": 1.5}
    alike(
        our_step(task, "kto", LABELLED, tmp_path / "kto", **same), their_step(task, "KTO", LABELLED, **same)
    )


def test_orpos_odds_ratio_moves_the_weights_as_trls_does(tmp_path):
    """TRL's other term imitates the prompts too, and drops out of a difference between two betas."""
    task, betas = ColourTask(tmp_path), (1.0, 0.1)
    ours = [our_step(task, "dpo", PAIRS, tmp_path / str(beta), loss="orpo", beta=beta) for beta in betas]
    alike(torch.sub(*ours), torch.sub(*(their_step(task, "ORPO", PAIRS, beta=beta) for beta in betas)))


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_divergence_of_distill_is_trls(beta):
    from trl.experimental.gkd import GKDTrainer

    student, teacher, head = torch.randn(7, 5), torch.randn(7, 5), torch.nn.Identity()
    ours = token_divergences(
        student, teacher, head=head, teacher_head=head, beta=beta, temperature=0.8, chunk_size=3
    )
    theirs = GKDTrainer.generalized_jsd_loss(student, teacher, beta=beta, temperature=0.8, reduction="none")
    torch.testing.assert_close(ours, theirs.sum(-1))
