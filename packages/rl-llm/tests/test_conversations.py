import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_chats import TEMPLATES, learned, small_chat, turns

from rl_llm.conversations import Chat, History, ToolCall, parse_calls

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
WITH_TOOL = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]},
    {"role": "tool", "content": "Go"},
    {"role": "assistant", "content": "Go"},
]
words = st.text("ab é\n😀.", min_size=1, max_size=8).map(str.strip).filter(bool)


@pytest.mark.parametrize("template", TEMPLATES)
def test_mask_is_exactly_the_assistant_tokens_and_their_terminators(template):
    chat = small_chat(template)
    example = chat.encode(WITH_TOOL)
    assert learned(chat, example) == f"{CALL}<|end|>Go<|end|>"
    assert example.tokens[: example.prompt_length] == chat.prompt(WITH_TOOL[:1])


@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=20)
@given(contents=st.lists(words, min_size=2, max_size=5))
def test_ids_are_the_templates_own_and_text_parses_back(template, contents):
    chat, messages = small_chat(template), turns(*contents)
    example = chat.encode(messages)
    native = turns(*([{"type": "text", "text": c}] for c in contents)) if template == "vision" else messages
    assert example.tokens == chat.tokenizer.apply_chat_template(native, return_dict=False)
    assert learned(chat, example) == "".join(f"{reply}<|end|>" for reply in contents[1::2])
    assert chat.parse(chat.render(messages)) == messages


def test_tool_calls_and_results_parse_back():
    chat = small_chat()
    assert chat.parse(chat.render(WITH_TOOL)) == History([WITH_TOOL])[0]


def test_an_empty_mask_is_reported():
    with pytest.raises(ValueError, match="no assistant tokens"):
        small_chat().encode("Only a question")


def test_thoughts_that_the_template_removes_are_not_in_the_mask():
    chat = small_chat("thinking")
    example = chat.encode(turns("Q", "<think>x</think>A", "Q", "<think>y</think>B"))
    assert learned(chat, example) == "A<|end|><think>y</think>B<|end|>"


def test_a_tokenizer_without_a_template_gets_plain_lines():
    chat = small_chat(None)
    assert chat.render("Hi", prompt=True) == "User: Hi\nAssistant:"
    assert learned(chat, chat.encode(turns("Hi", "Ho"))) == " Ho<|end|>"


@pytest.mark.parametrize("template", ["alternating", "brackets"])
def test_system_text_and_tool_results_are_never_dropped(template):
    text = small_chat(template).render([{"role": "system", "content": "Rules"}, *WITH_TOOL])
    assert "Rules\n\nGo" in text
    assert "<tool_response>\nGo\n</tool_response>" in text


def test_images_reach_a_template_that_takes_them_and_are_refused_by_others():
    image = {"type": "image", "path": "cat.png"}
    history = History([turns([image, {"type": "text", "text": "What?"}]), "Plain"])
    assert history.media() == [[image], []]
    assert history.last("user") == ["What?", "Plain"]
    assert "<image>What?" in small_chat("alternating").render(history[0])
    with pytest.raises(ValueError, match="'image', but the model reads text"):
        small_chat().render(history[0])


def test_extending_a_history_leaves_the_old_one():
    history = History(["A", "B"])
    assert history.extended(["x", None]).last() == ["x", None]
    assert history.last() == [None, None]
    with pytest.raises(ValueError, match="need a list of 2"):
        history.extended("xy")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"name": "f", "arguments": {"code": "a\nb"}}', ToolCall("f", {"code": "a\nb"})),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', ToolCall("f", {"a": 1})),
        (
            "<function=f>\n<parameter=code>\n  a < b\n</parameter>\n</function>",
            ToolCall("f", {"code": "  a < b"}, typed=False),
        ),
    ],
)
def test_json_and_xml_calls(text, expected):
    assert parse_calls(f"Let me see. <tool_call>\n{text}\n</tool_call>") == ("Let me see.", [expected])


PIECES = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=a>", "</parameter>"]


@given(st.lists(st.sampled_from([*PIECES, '{"name": "f"', "}", "[" * 2000, "1"])).map("".join))
def test_any_text_gives_named_calls_or_errors(text):
    calls = parse_calls(f"<tool_call>{text}")[1]
    assert calls
    assert all(call.error or call.name == "f" for call in calls)


@pytest.mark.heavy
def test_the_stock_template_of_smollm2():
    from transformers import AutoTokenizer

    chat = Chat(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert learned(chat, chat.encode(WITH_TOOL)) == f"{CALL}<|im_end|>Go<|im_end|>"
    assert chat.parse(chat.render(WITH_TOOL)) == History([WITH_TOOL])[0]
