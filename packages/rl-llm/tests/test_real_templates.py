"""The chat templates of real models, as TRL ships them: `nox -s templates`.

Each gets a tokenizer of single bytes, in which the template's tags are special tokens.
"""

import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from small_chats import learned, small_tokenizer, turns

from rl_llm.conversations import Chat

pytestmark = pytest.mark.heavy
TRL = find_spec("trl")
FOLDER = Path(TRL.origin).with_name("chat_templates") if TRL else Path("no TRL")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
TAGS = r"<[|｜]\w[\w▁]*[|｜]?>|<\w+\|>|<\|\"\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"  # noqa: RUF001
# By the start of a template's name: the tokenizer's end of text, and the token that ends a last reply.
ENDS = {
    "": ("<|endoftext|>", "<|im_end|>"),
    "cohere": ("<|END_OF_TURN_TOKEN|>",) * 2,
    "deepseek": ("<｜end▁of▁sentence｜>",) * 2,  # noqa: RUF001
    "diffusion_gemma": ("<eos>", "<turn|>"),
    "gemma": ("<eos>", "<end_of_turn>"),
    "gemma4": ("<eos>", "<turn|>"),
    "glm": ("<|endoftext|>", "<|user|>"),
    "gptoss": ("<|return|>",) * 2,
    "idefics": ("<eos>", "<end_of_utterance>"),
    "inkling": ("<eos>", "<|content_model_end_sampling|>"),
    "laguna": ("<eos>", "</assistant>"),
    "llama": ("<|end_of_text|>", "<|eot_id|>"),
    "llava": ("</s>",) * 2,
    "mistral": ("</s>",) * 2,
    "muse": ("<eos>", "<|eot|>"),
    "olmo": ("<|endoftext|>",) * 2,
    "phi3": ("<|endoftext|>", "<|end|>"),
    "phi4_mini": ("<|endoftext|>", "<|end|>"),
    "smolvlm": ("<eos>", "<end_of_utterance>"),
}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": SCHEMA}}
]
ARGUMENTS = {"city": "Lima (Peru),\n{old} <town>", "days": [1, "a", True], "units": {"rain": 0.5}}


def chat_of(name, **variables):
    source = (FOLDER / f"{name}.jinja").read_text("utf-8")
    eos, stop = ENDS[max(filter(name.removesuffix("_training").startswith, ENDS), key=len)]
    tokenizer = small_tokenizer(source, sorted({eos, stop, "<s>", *re.findall(TAGS, source)}), eos)
    tokenizer.bos_token = "<s>"
    return Chat(tokenizer, **variables), stop


def replies(chat, example):
    """The ids of each run of the mask."""
    marks = "".join("x" if kept else " " for kept in example.mask)
    return [example.tokens[slice(*run.span())] for run in re.finditer("x+", marks)]


def test_the_templates_were_found():
    assert {"gemma3", "glm4moe", "gptoss", "llama3_1", "mistral", "phi4", "qwen3"} < set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_each_reply_is_learned_up_to_one_stop_token(name):
    chat, stop = chat_of(name)
    example = chat.encode(
        [{"role": "system", "content": "Rules"}, *turns("Peru?", "Lima", "Chile?", "Maipo")]
    )
    assert "Rules" in chat.tokenizer.decode(example.tokens[: example.prompt_length])
    for ids, answer in zip(replies(chat, example), ("Lima", "Maipo"), strict=True):
        assert [token in chat.stop_ids for token in ids] == [False] * (len(ids) - 1) + [True]
        assert chat.reply(ids)["content"].rpartition("</think>")[2].strip() == answer
    assert learned(chat, example).endswith(stop)


@pytest.mark.parametrize("name", [name for name in NAMES if (FOLDER / f"{name}_training.jinja").exists()])
def test_the_mask_covers_what_trls_training_template_marks(name):
    chat, theirs = chat_of(name)[0], chat_of(f"{name}_training")[0].tokenizer
    messages = turns("Peru?", "Lima")
    if not chat._template._takes_text:
        messages = turns(*([{"type": "text", "text": text}] for text in ("Peru?", "Lima")))
    marked = theirs.apply_chat_template(messages, return_assistant_tokens_mask=True, return_dict=True)
    expected = learned(
        Chat(theirs), SimpleNamespace(tokens=marked["input_ids"], mask=marked["assistant_masks"])
    )
    # TRL also marks the line break after the stop token, and a thinking block that the prompt opens.
    ours = learned(chat, chat.encode(messages)).removesuffix("<|user|>")
    if name.startswith("olmo3_instruct"):  # TRL changes the token that this template ends a last reply with
        expected = expected.replace("<|im_end|>", "<|endoftext|>")
    assert ours[ours.index("Lima") :].strip() in expected
    assert "Peru" not in ours


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("inline", [False, True])
def test_reasoning_is_learned_in_every_turn(name, inline):
    switches = {"thinking": True, "enable_thinking": True}
    chat = chat_of(name, **switches)[0]
    messages = turns("Peru?", "Lima", "Chile?", "Maipo")
    for message, thought in zip(messages[1::2], ("Andes", "Coast"), strict=True):
        block = {"content": f"<think>\n{thought}\n</think>\n\n{message['content']}"}
        message |= block if inline else {"reasoning_content": thought}
    example = chat.encode(messages, keep_reasoning=True)
    assert re.findall("Andes|Lima|Coast|Maipo", learned(chat, example)) == ["Andes", "Lima", "Coast", "Maipo"]
    text = chat.tokenizer.decode(example.tokens).partition("Peru?")[2]
    assert re.findall("</?think>", text) in ([], ["<think>", "</think>"] * 2)
    first = replies(chat, example)[0]
    assert sum(token in chat.stop_ids for token in first) == 1
    assert chat.reply(first)["content"].rpartition("</think>")[2].strip() == "Lima"


@pytest.mark.parametrize("name", NAMES)
def test_a_call_is_read_back_and_an_episode_has_the_tokens_of_a_demonstration(name):
    chat = chat_of(name)[0]
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "weather", "arguments": ARGUMENTS}]}
    result = {"role": "tool", "name": "weather", "content": "Rain"}
    example = chat.encode([*turns("Peru?"), call, result, {"role": "assistant", "content": "Wet"}], TOOLS)
    first, second = replies(chat, example)
    assert "Forecasts." in chat.tokenizer.decode(example.tokens[: example.prompt_length])
    assert [token in chat.stop_ids for token in first] == [False] * (len(first) - 1) + [True]
    [found] = chat.calls(chat.reply(first)["content"])[1]
    assert (found.name, found.arguments["city"]) == ("weather", ARGUMENTS["city"])
    assert found.arguments == ARGUMENTS if found.typed else found.arguments.keys() == ARGUMENTS.keys()
    assert chat.calls(chat.reply(second)["content"])[1] == []
    bridge = chat.tokenizer.decode(chat.bridge(turns("Peru?"), first, [result], TOOLS))
    shown = chat.tokenizer.decode(example.tokens[example.prompt_length + len(first) : -len(second)])
    assert "Rain" in bridge
    assert bridge.startswith(shown[: shown.index("Rain")])


@pytest.mark.parametrize("name", NAMES)
def test_two_calls_are_both_read_back_or_refused(name):
    chat = chat_of(name)[0]
    calls = [{"name": "weather", "arguments": {"city": "Lima"}}, {"name": "clock", "arguments": {}}]
    messages = [*turns("Peru?"), {"role": "assistant", "tool_calls": calls}]
    if name in ("gptoss", "llama3_1", "llama3_2"):
        with pytest.raises(ValueError, match=r"leaves out a tool call|single tool-calls"):
            chat.encode(messages, TOOLS)
    else:
        found = chat.calls(chat.reply(replies(chat, chat.encode(messages, TOOLS))[0])["content"])[1]
        assert [{"name": each.name, "arguments": each.arguments} for each in found] == calls


def test_gpt_oss_may_name_its_tool_after_the_channel():
    chat = chat_of("gptoss")[0]
    text = "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>commentary "
    text += 'to=functions.weather <|constrain|>json<|message|>{"city": "Lima"}<|call|>'
    message = chat.reply(chat.tokenizer.encode(text))
    [call] = chat.calls(message["content"])[1]
    assert (message["reasoning_content"], call.name, call.arguments) == ("Look.", "weather", {"city": "Lima"})
