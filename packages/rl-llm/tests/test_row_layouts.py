"""Whatever in a row bears on training is used, or refused by name."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from small_chats import Script, learned, small_chat, turns

from rl_llm.conversations import read_demonstrations, read_preferences
from rl_llm.tasks import TaskConfig, make_task, play, read_prompts

TOOL = {"name": "weather", "description": "Forecasts.", "parameters": {"type": "object"}}
MOODY = "{{ mood }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"


def shown(row, template="chatml", **options):
    chat = small_chat(template)
    [example] = read_demonstrations([row], chat, **options)
    return chat.tokenizer.decode(example.tokens), learned(chat, example)


@pytest.mark.parametrize(
    ("row", "part"),
    [
        ({"messages": turns("Q", "A"), "system": "Rules"}, "system\nRules"),
        (
            {"messages": [{"role": "system", "content": "Own"}, *turns("Q", "A")], "system": "Rules"},
            "Rules\n\nOwn",
        ),
        ({"messages": turns("Q"), "completion": "A"}, "assistant\nA"),
        ({"messages": turns("Q", "A"), "tools": json.dumps([TOOL])}, "Forecasts."),
        ({"instruction": "Q", "context": "Facts", "response": "A"}, "Q\n\nFacts"),
        ({"instruction": "Q", "history": [["Hi", "Ho"]], "output": "A"}, "assistant\nHo"),
        ({"prompt": "Q", "reasoning": "Hmm", "answer": "A"}, "<think>\nHmm\n</think>\n\nA"),
        ({"messages": turns("Q", [{"type": "thinking", "thinking": "Hmm"}])}, "<think>\nHmm"),
        ({"messages": [*turns("Q"), {"role": "assistant", "function_call": {"name": "f"}}]}, '{"name": "f"'),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Q"},
                    {"from": "function_call", "value": '{"name": "f"}'},
                ]
            },
            '<tool_call>\n{"name": "f"',
        ),
    ],
)
def test_a_column_or_field_reaches_the_text(row, part):
    assert part in shown(row)[0]


def test_a_rows_variables_and_tools_reach_the_template_in_prompts_too():
    row = {"prompt": "Q", "answer": "A", "chat_template_kwargs": {"mood": "Calm"}, "tools": [TOOL]}
    chat, task = small_chat(MOODY), make_task(TaskConfig(task=[row], reward="exact"))
    [[episode]] = play(task, task.train, chat, Script(chat, "A"))
    assert chat.tokenizer.decode(episode.tokens) == shown(row, MOODY)[0]
    assert shown(row, MOODY)[0].startswith("CalmYou can call")


@pytest.mark.parametrize(
    "extra",
    [
        {"image": {"bytes": b"1"}},
        {"images": ["a.png"]},
        {"audio": "a.wav"},
        {"documents": [{"text": "D"}]},
        {"label": False},
        {"weight": 2},
    ],
)
def test_a_column_that_cannot_be_used_is_refused_unless_it_is_waived(extra):
    [name], row = extra, {"prompt": "Q", "answer": "A", **extra}
    with pytest.raises(ValueError, match=f"row 1: Found the column '{name}'.*{name}: null"):
        shown(row)
    assert shown(row, columns={name: None})[1] == "A<|end|>"


def test_media_and_margins_are_refused_but_a_containers_image_is_no_picture():
    with pytest.raises(ValueError, match="'image', but the model reads text"):
        shown({"messages": turns([{"type": "image"}], "A")}, "alternating")
    with pytest.raises(ValueError, match=r"row 1: Cannot read the image .*cat\.jpg"):
        read_prompts([{"prompt": "Q", "image": "cat.jpg"}])
    with pytest.raises(ValueError, match="column 'margin'"):
        read_preferences([{"prompt": "Q", "chosen": "A", "rejected": "B", "margin": 2}], small_chat())
    assert read_prompts([{"prompt": "Q", "image": "ubuntu:24.04"}])[0].data["image"] == "ubuntu:24.04"


def test_tokenized_rows_keep_their_labels_and_masks():
    ids = small_chat().tokenizer.encode("vwxyz")
    row = {"input_ids": ids, "labels": [-100, -100, *ids[2:]], "completion_mask": [1, 1, 1, 0, 1]}
    assert shown(row) == ("vwxyz", "xz")
    assert shown({"input_ids": ids, "attention_mask": [0, 1, 1, 1, 0]}) == ("wxy", "xy")


def test_a_call_from_parquet_gains_no_other_calls_arguments(tmp_path):
    calls = [{"name": "f", "arguments": {"a": {"x": 1}}}, {"name": "g", "arguments": {"b": 2, "a": {"y": 3}}}]
    rows = [{"messages": [*turns("Q"), {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    chat = small_chat()
    texts = [learned(chat, each) for each in read_demonstrations(tmp_path / "a.parquet", chat)]
    assert [chat.calls(text)[1][0].arguments for text in texts] == [call["arguments"] for call in calls]


@pytest.mark.parametrize(
    ("start", "ends"),
    [
        ("\n\nHuman: Peru?\n\nAssistant:", (" Lima.", " London.")),
        ("The sky is", (" blue", " b")),
        ("秘鲁的首都是", ("利马", "基多")),
    ],
)
def test_whole_texts_are_compared_after_the_words_that_they_share(start, ends):
    chat = small_chat()
    [pair] = read_preferences([{"chosen": start + ends[0], "rejected": start + ends[1]}], chat)
    assert [learned(chat, each) for each in pair] == [f"{end}<|end|>" for end in ends]
    assert chat.tokenizer.decode(pair[0].tokens) == f"{start}{ends[0]}<|end|>"


def test_replies_whose_prompt_has_another_name_are_not_taken_for_whole_texts():
    with pytest.raises(ValueError, match="set columns"):
        read_preferences([{"query": "Q", "chosen": "It is A", "rejected": "It is B"}], small_chat())


@pytest.mark.parametrize(
    ("extra", "count"), [({"prompt": "Q"}, 0), ({"prompt": "Rules"}, 1), ({"system": "Rules"}, 1)]
)
def test_whole_conversations_get_a_prompt_or_system_text_that_they_lack(extra, count):
    chat = small_chat()
    [(chosen, _)] = read_preferences(
        [{"chosen": turns("Q", "A"), "rejected": turns("Q", "B"), **extra}], chat
    )
    text = chat.tokenizer.decode(chosen.tokens)
    assert (text.count("Q"), text.count("Rules")) == (1, count)


def test_a_base_models_prompt_and_completion_are_joined_as_they_stand():
    assert shown({"prompt": "Peru:", "completion": " Lima"}, None) == ("Peru: Lima<|end|>", " Lima<|end|>")


def test_each_token_of_a_long_text_is_learned_once(tmp_path):
    (tmp_path / "book.txt").write_bytes("\ufeff0123\r\n56789".encode())
    chat = small_chat()
    pieces = read_demonstrations(tmp_path / "book.txt", chat, split_text=4)
    assert [learned(chat, each) for each in pieces] == ["123", "\n56", "789", "<|end|>"]


@pytest.mark.parametrize(
    ("rows", "message"), [({"train": []}, "one split"), (iter([]), "may never end"), (["Q"], "row 1")]
)
def test_objects_that_are_no_rows_are_named(rows, message):
    with pytest.raises(ValueError, match=message):
        read_prompts(rows)
