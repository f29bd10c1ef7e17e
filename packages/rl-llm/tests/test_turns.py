"""Stop tokens, masks and tool calls, under small templates with the habits of the common families."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_chats import Script, learned, small_chat, small_tokenizer, turns
from transformers import GenerationConfig, LlamaConfig

from rl_llm.conversations import Chat
from rl_llm.tasks import Prompt, Task, play
from rl_llm.tools import Toolbox

CHANNELS = (
    "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|say|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking and loop.last %}<|start|>assistant<|to|>self<|say|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>assistant<|to|>user<|say|>{{ m.content }}"
    "{{ '<|done|>' if loop.last else '<|end|>' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
NEXT_ROLE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
STRIPS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ opened }}{% endif %}"
)
EACH = "{% for k, v in f.arguments.items() %}"
CALL_FORMS = {
    "bare": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    "named": "[CALL]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "text": "[CALL]{{ f.name + ' ```' + f.arguments + '```' }}",
    "python": "<run>{{ f.name }}("
    + EACH
    + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})</run>",
    "tags": "<tool_call>{{ f.name }}" + EACH + "<key>{{ k }}</key><is>{{ v }}</is>{% endfor %}</tool_call>",
    "quotes": "<c>call:{{ f.name }}{{ '{' }}" + EACH + "{{ k }}:{{ '<q>' ~ v ~ '<q>' if v is string else v }}"
    "{{ ',' if not loop.last }}{% endfor %}}</c>",
}


def channels():
    special = ["<|start|>", "<|end|>", "<|say|>", "<|to|>", "<|done|>"]
    return Chat(small_tokenizer(CHANNELS, special, "<|done|>"))


def next_role():
    special = ["<|user|>", "<|assistant|>", "<|tool|>", "<|system|>", "<|eos|>"]
    return Chat(small_tokenizer(NEXT_ROLE, special, "<|eos|>"))


def calling(form):
    return small_chat(
        "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
        "{% set f = call.function %}" + CALL_FORMS[form] + "{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def repeat(text: str, times: int) -> str:
    """Repeats a text.

    Args:
        text: What.
        times: How often.
    """
    return text * times


def test_stop_tokens_are_the_templates_the_tokenizers_and_both_configs():
    tokenizer = small_tokenizer("chatml", ["<|start|>", "<|end|>", "<eos>", "<a>", "<b>"], "<eos>")
    a, b = tokenizer.convert_tokens_to_ids(["<a>", "<b>"])
    model = SimpleNamespace(
        config=LlamaConfig(eos_token_id=a), generation_config=GenerationConfig(eos_token_id=[b])
    )
    assert tokenizer.decode(Chat(tokenizer, model=model).stop_ids) == "<|end|><eos><a><b>"


def test_a_channels_end_is_no_stop_and_the_reward_sees_the_final_channel():
    chat = channels()
    assert chat.tokenizer.decode(chat.stop_ids) == "<|done|>"
    reply = "<|to|>self<|say|>Hmm<|end|><|start|>assistant<|to|>user<|say|>{}<|done|>"
    task = Task([Prompt("Q")], reward=lambda completion: completion == "B", rethink=1, rethink_prompt="No")
    engine = Script(chat, *(chat.tokenizer.encode(reply.format(answer)) for answer in "AB"))
    [[episode]] = play(task, task.train, chat, engine)
    assert (episode.reward, episode.messages[-1]["reasoning_content"]) == (1, "Hmm")
    demonstration = chat.encode(episode.messages, keep_reasoning=True)
    assert (demonstration.tokens, demonstration.mask) == (episode.tokens, episode.mask)
    assert learned(chat, episode) == reply.format("A") + reply.format("B")


def test_the_next_roles_token_is_learned_as_the_end_of_a_turn():
    chat = next_role()
    messages = [*turns("Q", "A"), {"role": "tool", "content": "R"}, *turns("Q", "B")[1:]]
    example = chat.encode(messages)
    assert learned(chat, example) == "A<|tool|>B<|user|>"
    assert chat.tokenizer.decode(example.tokens) == chat.render(messages) + "<|user|>"


@pytest.mark.parametrize(("stop", "added"), [("<|user|>", ""), ("<|eos|>", "<|user|>"), ("", "<|user|>")])
def test_the_next_role_is_opened_once_whatever_ended_the_reply(stop, added):
    chat = next_role()
    bridge = chat.bridge(turns("Q"), chat.tokenizer.encode(f"A{stop}"), turns("More"))
    assert chat.tokenizer.decode(bridge) == f"{added}More<|assistant|>"


@pytest.mark.parametrize("opened", ["", "<think>\n"])
@pytest.mark.parametrize(
    "reply", [{"content": "<think>\nHmm\n</think>\n\nA"}, {"content": "A", "thinking": "Hmm"}]
)
def test_reasoning_that_the_template_strips_is_learned_and_opened_once(opened, reply):
    chat = Chat(small_tokenizer(STRIPS), opened=opened)
    example = chat.encode([*turns("Q"), {"role": "assistant", **reply}] * 2, keep_reasoning=True)
    assert learned(chat, example) == "<think>\nHmm\n</think>\n\nA<|end|>".removeprefix(opened) * 2
    assert chat.tokenizer.decode(example.tokens).count("<think>") == 2


def test_reasoning_after_a_prompt_that_closes_the_block_is_refused():
    with pytest.raises(ValueError, match="Message 2 has reasoning"):
        Chat(small_tokenizer(STRIPS), opened="</think>").encode(turns("Q", "<think>Hmm</think>A"))


def test_a_message_is_rewritten_or_refused_and_never_dropped():
    chat = small_chat("brackets")
    messages = [
        {"role": "developer", "content": "One"},
        *turns("Q", "A"),
        {"role": "system", "content": "Two"},
    ]
    assert chat.render([*messages, *turns("Q")]) == "[INST] One\n\nQ [/INST]A<|end|>[INST] Two\n\nQ [/INST]"
    forgetful = small_chat(STRIPS.replace("in messages", "in messages[-2:]"))
    with pytest.raises(ValueError, match="leaves out the user message 1"):
        forgetful.prompt(turns("Q", "A", "Q"))


def test_a_reply_of_weight_zero_is_context_only():
    chat, messages = small_chat(), turns("Q", "A", "Q", "B", "Q", "C")
    messages[3]["weight"] = 0
    example = chat.encode(messages)
    assert (learned(chat, example), chat.tokenizer.decode(example.tokens)) == (
        "A<|end|>C<|end|>",
        chat.render(messages),
    )
    with pytest.raises(ValueError, match=r"'weight': 0\.5"):
        chat.encode([messages[0], {**messages[1], "weight": 0.5}])


@pytest.mark.parametrize("form", CALL_FORMS)
def test_the_template_lists_the_tools_and_its_own_calls_are_run(form):
    chat = calling(form)
    calls = [{"name": "repeat", "arguments": {"text": text, "times": 2}} for text in ('a, "(b)"\n}', "7")]
    written = learned(chat, chat.encode([*turns("Q"), {"role": "assistant", "tool_calls": calls}]))
    task = Task([Prompt("Q")], reward=lambda completion: 1, tools=Toolbox([repeat], "auto"))
    [[episode]] = play(task, task.train, chat, Script(chat, written.removesuffix("<|end|>"), "Done"))
    assert [each["content"] for each in episode.messages[2:]] == ['a, "(b)"\n}' * 2, "77", "Done"]
    text = chat.tokenizer.decode(episode.tokens)
    assert text.startswith('<|start|>tools\n[{"type": "function"')
    assert text.endswith(
        f"{written}<|start|>tool\n"
        + 'a, "(b)"\n}' * 2
        + "<|end|><|start|>tool\n77<|end|><|start|>assistant\nDone<|end|>"
    )


def test_a_broken_call_is_answered_with_the_models_own_form_and_a_json_answer_is_no_call():
    chat = calling("named")
    task = Task([Prompt("Q")], reward=lambda completion: 1, tools=Toolbox([repeat], "auto"))
    [[episode]] = play(task, task.train, chat, Script(chat, "[CALL]repeat[ARGS]{", "Done"))
    assert episode.messages[2]["content"].endswith('[CALL]NAME[ARGS]{"ARGUMENT": "VALUE"}')
    assert calling("bare").calls('{"name": "Ada", "born": 1815}')[1] == []
    assert chat.calls("<think>Perhaps [CALL]repeat[ARGS]{}</think>No")[1] == []


PIECES = ["[CALL]", "[ARGS]", "<run>", "<tool_call>", "<key>", "</key><is>", "</is>", "<c>call:", "<q>", "f"]


@pytest.mark.parametrize("form", CALL_FORMS)
@given(st.lists(st.sampled_from([*PIECES, *"{}()=:,\0", '{"name": "', "[" * 300, "a={[]: 1}"])).map("".join))
def test_any_text_gives_calls_or_errors(form, text):
    assert all(isinstance(call.arguments, dict) for call in calling(form).calls(text)[1])


def test_a_template_without_tools_gets_them_in_the_system_prompt():
    chat, toolbox = small_chat(), Toolbox([repeat], "auto")
    task = Task([Prompt("Q")], reward=lambda completion: 1, tools=toolbox, system_prompt="Rules")
    [[episode]] = play(task, task.train, chat, Script(chat, "Done"))
    assert chat.tokenizer.decode(episode.tokens).startswith(
        f"<|start|>system\nRules\n\n{toolbox.instructions()}<|end|>"
    )


@pytest.mark.parametrize(
    ("template", "form", "expected"),
    [(None, "auto", "Q"), ("chatml", "text", "Q"), (None, "chat", "User: Q\nAssistant:")],
)
def test_plain_text_stays_plain(template, form, expected):
    chat = Chat(small_tokenizer(template), prompt_format=form)
    task = Task([Prompt("Q")], reward=lambda completion: 1)
    [[episode]] = play(task, task.train, chat, Script(chat, " A"))
    assert chat.tokenizer.decode(episode.tokens) == f"{expected} A<|end|>"
