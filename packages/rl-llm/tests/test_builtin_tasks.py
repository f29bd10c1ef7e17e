import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
import torch
from small_chats import Script, learned, small_chat, small_tokenizer, turns
from transformers import GPT2Config, GPT2ForSequenceClassification

from rl_llm.tasks import KLController, RewardModel, TaskConfig, make_task, play
from rl_llm.tasks.answers import exact, number
from rl_llm.tasks.generated import reaches_target
from rl_llm.tasks.math_answers import math


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("3 + 4 = 7.", 7, 1),
        ("It is 17", 7, 0),
        ("7.5", 7, 0),
        ("1234.5", "1.2345E+03", 1),
        ("-7", 7, 0),
        ("10-7", 7, 1),
        ("It costs $1,200.00", "1200", 1),
        ("<answer>7</answer> of 9", 7, 1),
        ("<think>7</think>No idea", 7, 0),
        ("9" * 5000, 7, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_number(reply, answer, reward):
    assert number(reply, answer) == reward


def test_listing_numbers_does_not_pay_when_only_one_is_allowed():
    assert [number("7 8", 7, position=each) for each in ("first", "last", "only")] == [1, 0, 0]


def test_exact_forgives_only_case_spacing_and_a_full_stop():
    assert [exact(each, ["New York", "NYC"]) for each in (" new  york.", "nyc", "Not New York")] == [1, 1, 0]


def test_arithmetic_is_right_repeatable_and_holds_out_whole_families():
    task = make_task("arithmetic", operators="+-*/", low=-3, high=9, size=200)
    for prompt in (*task.train, *task.held_out):
        assert Fraction(eval(prompt.data["expression"])) == prompt.data["answer"]
    train, held = ({tuple(each.data["group"]) for each in part} for part in (task.train, task.held_out))
    assert held
    assert not train & held
    assert make_task("arithmetic", operators="+-*/", low=-3, high=9, size=200).train == task.train


def test_every_countdown_puzzle_has_a_solution():
    task = make_task("countdown", size=100, numbers=4)
    assert {task.reward(p.data["solution"], p.data["numbers"], p.data["target"]) for p in task.train} == {1}


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("So **(2 + 3) * 4** = 20.", 1),
        ("20", 0),
        ("4 * 5", 0),
        ("2*3+4", 0),
        ("2**3**4", 0),
        ("4*(2+3)+0", 0),
    ],
)
def test_countdown_needs_each_number_once_and_the_target(reply, reward):
    assert reaches_target(reply, [2, 3, 4], 20) == reward


def test_each_pass_has_every_prompt_and_batches_resume_anywhere():
    task = make_task("arithmetic", size=20)
    size = len(task.train)
    order = [prompt.origin for prompt in task.batch(0, 2 * size)]
    assert sorted(order[:size]) == sorted(order[size:]) == sorted(prompt.origin for prompt in task.train)
    assert order[:size] != order[size:]
    assert [prompt.origin for prompt in task.batch(size - 2, 5)] == order[size - 2 : size + 3]


def test_a_task_gives_demonstrations_and_preferences():
    task, chat = make_task("arithmetic", size=10), small_chat()
    right = [f"{prompt.data['answer']}<|end|>" for prompt in task.train]
    assert [learned(chat, each) for each in task.demonstrations(chat, task.train)] == right
    pairs = task.preferences(chat, task.train)
    assert [learned(chat, chosen) for chosen, _ in pairs] == right
    assert all(chosen.tokens != rejected.tokens for chosen, rejected in pairs)


def test_gsm8k_asks_alike_in_both_files_and_never_trains_on_the_test_file(tmp_path):
    rows = [{"question": question, "answer": "2*600=<<2*600=1200>>1200\n#### 1,200"} for question in "AB"]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "test.jsonl").write_text(json.dumps(rows[1]))
    config = TaskConfig(task="gsm8k", held_out_file=f"{tmp_path}/test.jsonl")
    task = make_task(config, source=f"{tmp_path}/train.jsonl", request="!")
    assert [[prompt.text for prompt in part] for part in (task.train, task.held_out)] == [["A!"], ["B!"]]
    data = task.train[0].data
    assert data["solution"] == "2*600=1200\n#### 1,200"
    replies = ["2 and 600.\n#### 1200", r"So $\boxed{1200.0}$", "It is $1,200.", "1200?\n#### 12", ""]
    assert [task.reward(reply, data["answer"]) for reply in replies] == [1, 1, 1, 0, 0]


def test_math_compares_values_from_any_thread_and_treats_replies_as_text():
    cases = [("0.5", r"\frac{1}{2}"), ("$1+x$", "x+1"), ("$5", "$5"), ("''')\nprint(True) #", "3")]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda case: math(*case), cases)) == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"task": "gsm8"}, "need gsm8k, "),
        ({"task_options": {"hihg": 3}}, "no option 'hihg'"),
        ({"reward": "exct"}, "Found the reward 'exct'"),
        ({"reward": "json:lods"}, "json has no function 'lods'"),
        ({"reward_options": {"positon": "last"}}, "no option 'positon'"),
        ({"reward_options": {"position": "lst"}}, "position='lst'"),
        ({"tools": ("pyton",)}, "Found the tool 'pyton'"),
        ({"tools": ("browser",)}, "Found the hosts"),
        ({"tools": ("python",), "tool_options": {"python": {"secs": 1}}}, "no option 'secs'"),
        ({"rethink": 9}, "rethink < max_turns"),
    ],
)
def test_a_mistyped_setting_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        make_task(TaskConfig(**{"task_options": {"size": 5}, **config}))


def test_kl_penalty_is_per_token_and_the_reward_stands_on_the_last():
    log_probs = torch.tensor([[-1.0, torch.nan, -2.0, torch.nan]])
    reference, mask = torch.tensor([[-2.0, 0.0, -1.0, 0.0]]), torch.tensor([[True, False, True, False]])
    rewards = KLController(0.5).penalize(torch.tensor([3.0]), log_probs, reference, mask)
    assert rewards.tolist() == [[-0.5, 0.0, 3.5, 0.0]]


@pytest.mark.parametrize(
    ("target", "kl", "coef"),
    [(None, 9.0, 1.0), (2.0, 9.0, 1.02), (2.0, 1.8, 0.99), (2.0, 0.0, 0.98), (2.0, torch.nan, 1.0)],
)
def test_kl_weight_moves_towards_its_target_and_is_saved(target, kl, coef):
    controller, restored = KLController(1.0, target, horizon=100), KLController(1.0, target)
    controller.update(kl, samples=10)
    restored.load_state_dict(controller.state_dict())
    assert restored.coef == pytest.approx(coef)


def test_reward_model_scores_the_terminator_even_if_it_is_the_padding_token(tmp_path):
    tokenizer = small_tokenizer()
    end = tokenizer.eos_token_id
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, num_labels=1, **ids)
    model = GPT2ForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    conversations, expected = [turns("Q", "Short"), turns("Q", "A longer reply")], []
    for messages in conversations:
        tokens = tokenizer.apply_chat_template(messages, return_dict=False)[:-1]
        expected.append(model.score(model.transformer(torch.tensor([tokens]))[0][0, -1]).item())
    task = make_task(TaskConfig(reward=f"model:{tmp_path}"), size=5)
    assert task.reward(["", ""], conversations) == pytest.approx(expected, abs=1e-6)

    model.transformer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is not a reward model"):
        RewardModel(str(tmp_path))


def test_a_reward_model_without_a_template_reads_plain_text_as_it_stands(tmp_path):
    tokenizer = small_tokenizer(None)
    config = GPT2Config(
        vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, num_labels=1, eos_token_id=None
    )
    GPT2ForSequenceClassification(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = GPT2ForSequenceClassification.from_pretrained(tmp_path)
    expected = model(torch.tensor([tokenizer.encode("Q A<|end|>")])).logits.item()
    task, chat = make_task(TaskConfig(task=[{"prompt": "Q"}], reward=model)), small_chat(None)
    assert play(task, task.train, chat, Script(chat, " A"))[0][0].reward == pytest.approx(expected, abs=1e-6)
