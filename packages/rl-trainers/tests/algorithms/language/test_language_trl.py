"""Against TRL itself and a real `datasets.Dataset`: `nox -s templates`."""

import json
import re
from pathlib import Path

import pytest
from colour_task import PROMPTS, ColourTask, logged

import rl_trainers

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
