"""A byte-level tokenizer, templates with the habits of the common families, and a scripted engine."""

from functools import cache
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rl_llm.conversations import Chat

TEMPLATES = {
    # A default system prompt, and no knowledge of tool calls or parts.
    "chatml": (
        "{% if messages[0].role != 'system' %}<|start|>system\nBe kind.<|end|>\n{% endif %}"
        "{% for m in messages %}{{ '<|start|>' + m.role + '\n' + m.content + '<|end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    # Trims, renames the assistant, refuses other roles and takes images.
    "alternating": (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "<|start|>{{ ['user', 'model'][loop.index0 % 2] }}\n"
        "{% if m.content is string %}{{ m.content | trim }}"
        "{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
        "{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>model\n{% endif %}"
    ),
    # No generation prompt, and silently drops what it does not know.
    "brackets": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% elif m.role == 'assistant' %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    ),
    # Shows only lists of parts, so bare text would vanish.
    "vision": (
        "{% for m in messages %}<|start|>{{ m.role }}: {% for p in m.content %}{{ p.text }}{% endfor %}"
        "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant: {% endif %}"
    ),
    # Leaves a turn open after a call, and has no place for a result on its own.
    "open-call": (
        "{% for m in messages if m.role != 'tool' %}<|start|>{{ m.role }}\n{{ m.content }}"
        "{{ m.tool_calls[0].function.name if m.tool_calls else '<|end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    # Removes the thoughts of all turns but the last.
    "thinking": (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
}


def small_tokenizer(template="chatml", special=("<|start|>", "<|end|>"), eos="<|end|>"):
    """One token for each byte, and "ab". Padding is the end of a turn."""
    vocabulary = {token: i for i, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, pad_token=eos)
    tokenizer.chat_template = TEMPLATES.get(template, template)
    return tokenizer


@cache
def small_chat(template="chatml"):
    return Chat(small_tokenizer(template))


def learned(chat, example):
    """The text of the tokens in the mask."""
    return chat.tokenizer.decode([t for t, kept in zip(example.tokens, example.mask, strict=True) if kept])


def turns(*contents, roles=("user", "assistant")):
    return [{"role": roles[i % len(roles)], "content": content} for i, content in enumerate(contents)]


class Script:
    """An engine that gives these replies in order: text, which gets a terminator, or ids."""

    def __init__(self, chat, *replies):
        self.chat, self.replies, self.prompts = chat, iter(replies), []

    def __call__(self, prompts):
        self.prompts += prompts
        replies = [next(self.replies) for _ in prompts]
        replies = [self.chat.tokenizer.encode(f"{r}<|end|>") if isinstance(r, str) else r for r in replies]
        return [SimpleNamespace(tokens=ids, log_probs=[-0.5] * len(ids)) for ids in replies]
