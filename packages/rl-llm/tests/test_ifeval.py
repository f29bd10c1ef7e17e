import json

import pytest

from rl_llm.tasks import make_task
from rl_llm.tasks.ifeval import _CHECKS, ifeval

ENGLISH = "the weather is fine and we are going for a walk"
CASES = {
    "keywords:existence": ({"keywords": ["cat", "C++"]}, "Cats like c++", "Cats like c"),
    "keywords:frequency": ({"keyword": "go", "frequency": 2, "relation": "at least"}, "Go, go", "Go"),
    "keywords:forbidden_words": ({"forbidden_words": ["cat"]}, "A catalogue", "A Cat."),
    "keywords:letter_frequency": (
        {"letter": "e", "let_frequency": 2, "let_relation": "less than"},
        "Eb",
        "Eve",
    ),
    "language:response_language": ({"language": "de"}, "Das Wetter ist heute schön und wir gehen", "1234"),
    "length_constraints:number_sentences": (
        {"num_sentences": 3, "relation": "less than"},
        "Dr. Who paid 3.50 in the U.S. today. Really?",
        'He said "Go." She went! Why',
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "A\n***\nB\n***", "A *** *** B"),
    "length_constraints:number_words": ({"num_words": 3, "relation": "at least"}, "It's on", "Not - so"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "then"},
        'First.\n\n"Then, more',
        "Then.\n\nThence",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] at [b]", "[a] at [b\n]"),
    "detectable_content:postscript": ({"postscript_marker": "P.P.S"}, "Bye\np. p. s. hi", "Bye\nP.S. hi"),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**T**\n* a\n  - b", "* a\n* b\n* c"),
    "detectable_format:constrained_response": ({}, "Well. My answer is no.", "my answer is no"),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "**a** * *"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 a Part 2 b",
        "Part 1 a PART 2 b",
    ),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', "{'a': 1}"),
    "detectable_format:title": ({}, "<<Rain>>\ntext", "<< >>"),
    "combination:two_responses": ({}, "A\n******\nB", "A\n******\nA"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, "say hi. Hi", "Sure. Say hi."),
    "startend:end_checker": ({"end_phrase": "Any more?"}, '"Done. any more?"', "Any more? No"),
    "startend:quotation": ({}, ' "A\nB" ', '"'),
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"},
        "NO, it is OK.",
        "WELL-KNOWN Fact",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH.title()),
    "change_case:english_lowercase": ({}, ENGLISH, "das wetter ist heute schön und wir gehen"),
    "punctuation:no_comma": ({}, "A b", "A, b"),
}


@pytest.mark.parametrize("name", _CHECKS)
def test_each_instruction_tells_a_following_reply_from_a_near_miss(name):
    arguments, follows, misses = CASES[name]
    assert [ifeval(reply, [name], [arguments]) for reply in (follows, misses, " \n")] == [1, 0, 0]


def test_loose_forgives_a_first_line_a_last_line_and_asterisks():
    reply, names = 'Sure, here:\n**"Hello"**\nBye', ["startend:quotation"]
    assert ifeval(reply, names, [{}]) == 0
    assert ifeval(reply, names, [{}], loose=True) == 1
    assert ifeval("One, line", ["punctuation:no_comma"], [{}], loose=True) == 0


def test_share_of_instructions_or_all_of_them():
    names = ["startend:quotation", "punctuation:no_comma"]
    assert [ifeval("Hello", names, [{}, {}], every=every) for every in (False, True)] == [0.5, 0]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("keywords:exist", {}, "Found the instruction 'keywords:exist'"),
        ("keywords:existence", {}, r"needs \['keywords'\]"),
        ("keywords:existence", {"keywords": "cat"}, "need a list of words"),
        ("length_constraints:number_words", {"num_words": 1, "relation": "at most"}, "need 'less than'"),
    ],
)
def test_a_bad_instruction_names_its_row(tmp_path, name, arguments, message):
    good = {"prompt": "A", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{"keywords": None}]}
    bad = {"prompt": "B", "instruction_id_list": [name], "kwargs": [arguments]}
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(bad)}")
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: .*{message}"):
        make_task("ifeval", source=f"{tmp_path}/a.jsonl")
