import json
import sys
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_chats import learned, small_chat, turns

from rl_llm.conversations import read_demonstrations, read_preferences
from rl_llm.conversations.splits import hold_out
from rl_llm.tasks import TaskConfig, make_task, read_prompts

ROWS = [{"prompt": 'Say "é",\ntwice', "answer": "1"}, {"prompt": "B", "answer": "2"}]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def written(folder, name, content):
    content = content if isinstance(content, str | bytes) else "\n".join(map(json.dumps, content))
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


def as_rows(source):
    return [{"prompt": prompt.text, "answer": prompt.data["answer"]} for prompt in read_prompts(source)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", 'prompt,answer\n"Say ""é"",\ntwice",1\nB,2'),
        ("a.csv", '\ufeff\r\n Prompt ;Answer;\r\n"Say ""é"",\r\ntwice";1;\r\n;;\r\nB;2;\r\n'),
        ("a.csv", 'sep=;\nprompt;answer\n"Say ""é"",\ntwice";1\nB;2'),
        ("a.csv", 'prompt, answer\n"Say ""é"",\ntwice", "1"\nB, 2'),
        ("a.tsv", 'prompt\tanswer\n"Say ""é"",\ntwice"\t1\nB\t2\n'),
    ],
)
def test_files_as_users_save_them_give_the_same_prompts(tmp_path, name, text):
    assert as_rows(written(tmp_path, name, text)) == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert as_rows(tmp_path / "a.parquet") == ROWS


def test_a_hub_name_gives_the_dataset_its_config_and_its_split(monkeypatch):
    def load_dataset(name, config, split):
        return {("me/sums", "easy", "test"): ROWS}[name, config, split]

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    assert as_rows("hub:me/sums:easy@test") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "C"', r"a.jsonl, line 4, column 15: This is not valid JSON"),
        (
            "a.jsonl",
            JSONL + '{"query": "C"}',
            r"a.jsonl, line 3: Found the columns \['query'\], but need 'pro",
        ),
        ("a.jsonl", JSONL + '{"prompt": "C"}', r"a.jsonl, line 3: The reward function takes 'answer'"),
        ("a.jsonl", JSONL + '{"prompt": " ", "answer": 1}', r"line 3: The column 'prompt' is empty"),
        ("a.jsonl", JSONL + '{"prompt": "C", "answer": NaN}', r"line 3: The column 'answer'.* is empty"),
        ("a.jsonl", JSONL + '{"prompt": "\\ud83d", "answer": 1}', r"line 3: .*surrogates"),
        ("a.jsonl", [{"prompt": [{"role": "robot", "content": "x"}]}], r"line 1: .* needs a role"),
        ("a.csv", 'prompt,answer\n"A\nB",1\nC, or D,2', r"a.csv, line 4: Found 3 cells"),
        ("a.csv", 'prompt,answer\n"A,1\nB,2', r"a.csv, line 2: The double quotes do not pair up"),
        ("a.csv", "prompt,Prompt\nA,B", r"line 1: The column 'prompt' stands twice"),
        ("a.csv", "prompt;answer\nA;1,5", r"line 2: Found the answer '1,5', but need a number"),
        ("a.csv", "prompt,answer\né,1".encode("cp1252"), r"a.csv is not UTF-8"),
        ("a.csv", "prompt,answer\n", r"a.csv has no rows"),
        ("a.parquet", "not parquet", r"a.parquet: "),
        ("a.xlsx", "", r"a file ending .jsonl"),
    ],
)
def test_a_bad_file_is_named_with_its_row(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        make_task(TaskConfig(task=written(tmp_path, name, content), reward="number"))


def test_a_prompt_longer_than_the_context_names_its_row(tmp_path):
    path = written(tmp_path, "a.csv", f"query,answer\nA,1\n{'x' * 200},2")
    task = make_task(TaskConfig(task=path, reward="exact", columns={"prompt": "query"}))
    task.check(small_chat(), max_length=300, max_new_tokens=10)
    with pytest.raises(ValueError, match=r"a.csv, line 3: The prompt has 2\d\d tokens"):
        task.check(small_chat(), max_length=100, max_new_tokens=10)


def test_layouts_of_demonstrations(tmp_path):
    rows = [
        {"messages": turns("Q", "A", "Q", "B"), "reward": "0.5"},
        {"prompt": turns("Q", "A", "Q"), "completion": "B", "reward": 0},
        {"instruction": "Q", "input": "I", "output": "C"},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "D"}]},
        {"text": "Plain"},
    ]
    chat, path = small_chat(), written(tmp_path, "a.jsonl", rows)
    examples = read_demonstrations(path, chat)
    texts = [learned(chat, example).replace("<|end|>", "$") for example in examples]
    assert texts == ["A$B$", "B$", "C$", "D$", "lain$"]
    assert [example.reward for example in examples] == [0.5, 0.0, None, None, None]
    with pytest.raises(ValueError, match=r"line 1: Found \d+ tokens, but the context holds 5"):
        read_demonstrations(path, chat, max_length=5)


def test_preferences_mask_only_where_the_conversations_differ(tmp_path):
    rows = [
        {"prompt": "Q", "chosen": "Yes", "rejected": "No"},
        {"chosen": turns("Q", "A", "Q", "Yes"), "rejected": turns("Q", "A", "Q", "No")},
    ]
    chat = small_chat()
    pairs = read_preferences(written(tmp_path, "a.jsonl", rows), chat)
    assert [[learned(chat, each) for each in pair] for pair in pairs] == [["Yes<|end|>", "No<|end|>"]] * 2


@given(st.lists(st.integers(0, 20), min_size=1), st.integers(0, 10))
def test_held_out_items_are_never_trained_on_whatever_their_order(items, size):
    train, held = hold_out(items, size)
    assert train
    assert len(held) <= size
    assert not set(train) & set(held)
    assert sorted(train + held) == sorted(items)
    assert hold_out(items[::-1], size)[1] == held[::-1]
