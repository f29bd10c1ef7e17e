"""Demonstrations and preference pairs, read from rows in the layouts that public datasets use."""

import math
import re
from dataclasses import replace
from os.path import commonprefix

from ..errors import located
from .chat import Chat, Encoded
from .layouts import (
    CONVERSATION_COLUMNS,
    PROMPT_COLUMNS,
    context_in,
    has_plain_prompt,
    is_text,
    messages_in,
    prompt_in,
    require_no_pictures,
    unusable,
    with_pictures,
    with_system,
)
from .messages import REASONING_FIELDS, Message, as_messages, reasoning_of, text_of
from .rows import Columns, Row, Source, read_rows

_COMPLETION_COLUMNS = ("completion", "response", "output", "answer")
_MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask", "attention_mask")
_SIDES = ("chosen", "rejected")
_LABELS = dict.fromkeys(("true", "1", "1.0"), 1.0) | dict.fromkeys(("false", "0", "0.0"), 0.0)


def read_demonstrations(
    source: Source,
    chat: Chat,
    max_length: int | None = None,
    columns: Columns = None,
    *,
    split_text: int | None = None,
) -> list[Encoded]:
    """An example for each row, encoded by `chat`.

    `source` is a file, `hub:OWNER/NAME`, a `datasets.Dataset` or a list of rows. A row has `messages`,
    `prompt` and `completion`, `text` or `input_ids`, and perhaps a `reward`; `columns` gives the source's own
    name for any of those. The mask covers every assistant turn of `messages`, only the completion, or all the
    text. A row of more than `max_length` tokens is an error. A `text` of more than `split_text` tokens
    becomes several examples.
    """
    examples = []
    for row in read_rows(source, columns):
        with located(row.origin):
            _require_unweighted(row)
            example, reward = _demonstration(row, chat), _reward(row)
            for piece in _pieces(example, split_text) if split_text and _is_raw(row) else [example]:
                piece.reward = reward
                examples.append(_fitted(piece, max_length))
    return examples


def read_preferences(
    source: Source, chat: Chat, max_length: int | None = None, columns: Columns = None
) -> list[tuple[Encoded, Encoded]]:
    """The chosen and the rejected sequence of each row.

    The columns `chosen` and `rejected` are replies to `prompt`, or whole conversations or texts that start
    alike. Their masks cover what follows the start that they share. `source`, `chat`, `max_length` and
    `columns` are as in `read_demonstrations`.
    """
    pairs = []
    for row in read_rows(source, columns):
        with located(row.origin):
            _require_unweighted(row, "margin")
            better, worse = _pair(row, chat)
            pairs.append((_fitted(better, max_length), _fitted(worse, max_length)))
    return pairs


def read_labelled(
    source: Source, chat: Chat, max_length: int | None = None, columns: Columns = None
) -> list[Encoded]:
    """Replies whose `reward` is 1 if they are good, and 0 if they are bad.

    A row is a demonstration with a `label` that is true or false, or a preference, which gives one of each.
    `source`, `chat`, `max_length` and `columns` are as in `read_demonstrations`.
    """
    examples = []
    for row in read_rows(source, columns):
        with located(row.origin):
            _require_unweighted(row, "margin")
            if row.find(*_SIDES):
                found = list(zip(_pair(row, chat), (1.0, 0.0), strict=True))
            elif (label := _LABELS.get(str(row.value("label")).strip().lower())) is None:
                raise ValueError(f"Found the label {row.data['label']!r:.80}, but need true or false.")
            else:
                found = [(_demonstration(replace(row, ignored=row.ignored | {"label"}), chat), label)]
            examples += [_fitted(replace(each, reward=reward), max_length) for each, reward in found]
    return examples


def _demonstration(row: Row, chat: Chat) -> Encoded:
    if row.find("label") and str(row.data["label"]).lower() == "false" and not _is_raw(row):
        raise unusable("label", "a reply that is labelled false would be imitated like the others")
    if row.find("input_ids"):
        return _tokenized(row, len(chat.tokenizer))
    if _is_raw(row):
        context_in(row)
        require_no_pictures(row)
        tokens = chat.tokenizer(str(row.data["text"]), verbose=False)["input_ids"]
        if not chat.stopped(tokens):
            end = chat.tokenizer.eos_token_id
            tokens += chat.stop_ids[-1:] if end is None else [end]
        return Encoded(tokens, [False] + [True] * (len(tokens) - 1))  # nothing predicts the first token
    if row.find(*CONVERSATION_COLUMNS):
        prompt, plain = with_system(row, messages_in(row, *CONVERSATION_COLUMNS)), False
        if prompt[-1]["role"] == "assistant" or not row.find(*_COMPLETION_COLUMNS):
            return _encoded(row, chat, prompt, 0)
    else:
        prompt, plain = prompt_in(row), has_plain_prompt(row)
    completion = messages_in(row, *_COMPLETION_COLUMNS, role="assistant")
    thought = row.data.get(row.find(*REASONING_FIELDS) or "")
    if isinstance(thought, str) and thought not in "".join(reasoning_of(completion[0])):
        completion[0][REASONING_FIELDS[0]] = thought
    return _encoded(row, chat, prompt + completion, len(prompt), plain)


def _pair(row: Row, chat: Chat) -> list[Encoded]:
    sides = [messages_in(row, name, role="assistant") for name in _SIDES]
    texts = all(is_text(row.data[name]) for name in _SIDES)
    has_prompt = row.find(*PROMPT_COLUMNS, *CONVERSATION_COLUMNS)
    if texts and not has_prompt and (start := _shared_text(row)):
        replies = (as_messages(text_of(side[0]).removeprefix(start), "assistant") for side in sides)
        opening = with_system(row, as_messages(start))
        return [_encoded(row, chat._as_it_stands, opening + each, len(opening)) for each in replies]
    if sides[0][0]["role"] == "assistant":
        prompt = prompt_in(row)
        if prompt[-1]["role"] == "assistant" and text_of(prompt[-1]) == text_of(sides[0][-1]):
            prompt.pop()  # `messages` holds the chosen conversation once more
        sides = [prompt + side for side in sides]
    elif row.find(*PROMPT_COLUMNS) and not _repeats(sides[0], prompt := prompt_in(row)):
        sides = [prompt + side for side in sides]
    else:
        sides = [with_system(row, side) for side in sides]
    shared = min(map(len, sides)) - 1
    first = next((i for i in range(shared) if sides[0][i] != sides[1][i]), shared)
    return [_encoded(row, chat, side, first, texts and has_plain_prompt(row)) for side in sides]


def _shared_text(row: Row) -> str:
    """The start of two whole texts, up to where a word ends. Empty if they look like mere replies."""
    texts = [str(row.data[name]) for name in _SIDES]
    shared = commonprefix(texts)  # noqa: RUF071
    # Where words are not set apart by spaces, as in Chinese, it ends at any character.
    start = shared[: len(shared) - len(re.split(r"[^!-~]", shared)[-1])].rstrip()
    others = [name for name, value in row.data.items() if isinstance(value, str) and row.find(name)]
    # A prompt may stand in a column of another name, while the replies happen to begin alike.
    alone = {name.lower() for name in others} <= {*_SIDES, "system"}
    return start if alone or "\n" in start else ""


def _repeats(conversation: list[Message], prompt: list[Message]) -> bool:
    return any(text_of(prompt[-1]).strip() in text_of(each) for each in conversation)


def _encoded(row: Row, chat: Chat, messages: list[Message], start: int, plain: bool = False) -> Encoded:
    context = context_in(row)
    own = chat._for_row(text=plain, variables=context.variables)
    if own.images is None:
        require_no_pictures(row, "the model reads text")
    else:
        messages = with_pictures(row, messages)
    return own.encode(messages, context.tools, start=start, keep_reasoning=True)


def _is_raw(row: Row) -> bool:
    return bool(row.find("text")) and not row.find(*PROMPT_COLUMNS, *CONVERSATION_COLUMNS, "input_ids")


def _tokenized(row: Row, vocabulary: int) -> Encoded:
    context_in(row)
    require_no_pictures(row)
    tokens = row.data["input_ids"]
    if not (
        isinstance(tokens, list) and all(type(each) is int and 0 <= each < vocabulary for each in tokens)
    ):
        raise ValueError(f"Found the input_ids {tokens!r:.80}, but need a list of this tokenizer's ids.")
    columns = {name: row.data[name] for name in filter(row.find, ("labels", *_MASK_COLUMNS))}
    if wrong := [
        name for name, each in columns.items() if not isinstance(each, list) or len(each) != len(tokens)
    ]:
        raise ValueError(f"The column {wrong[0]!r} needs one entry for each of the {len(tokens)} input_ids.")
    labels, attended = columns.pop("labels", tokens), columns.get("attention_mask", [1] * len(tokens))
    if any(label not in (token, -100) for label, token in zip(labels, tokens, strict=True)):
        raise ValueError("Each of the labels must be -100 or the input id in its place.")
    mask = [label != -100 and all(kept) for label, *kept in zip(labels, *columns.values(), strict=True)]
    tokens, mask = ([each for each, real in zip(x, attended, strict=True) if real] for x in (tokens, mask))
    if not any(mask[1:]):
        raise ValueError("The row's labels and masks leave no token to learn from.")
    return Encoded(tokens, [False, *mask[1:]])


def _pieces(text: Encoded, length: int) -> list[Encoded]:
    """Each starts with the last token of the one before, so that every token is learned once."""
    pieces = (
        text.tokens[start : start + length] for start in range(0, len(text.tokens) - 1, max(length - 1, 1))
    )
    return [Encoded(piece, [False] + [True] * (len(piece) - 1)) for piece in pieces]


def _require_unweighted(row: Row, *others: str) -> None:
    for name in filter(row.find, ("weight", "sample_weight", *others)):
        if row.data[name] not in ((0, "0") if name in others else (1, "1", "1.0")):
            raise unusable(name, "all rows count alike in the loss")


def _reward(row: Row) -> float | None:
    if not row.find("reward"):
        return None
    try:
        reward = float(row.data["reward"])
    except (TypeError, ValueError):
        raise ValueError(f"Found the reward {row.data['reward']!r}, but need a number such as 0.5.") from None
    return reward if math.isfinite(reward) else None


def _fitted(example: Encoded, max_length: int | None) -> Encoded:
    if max_length is not None and len(example.tokens) > max_length:
        raise ValueError(
            f"Found {len(example.tokens)} tokens, but the context holds {max_length}. "
            "Shorten or remove the row, raise max_length, or set overlong to cut or skip."
        )
    return example
