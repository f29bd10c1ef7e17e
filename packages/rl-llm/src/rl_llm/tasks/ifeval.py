"""The 25 instruction types of IFEval (Zhou et al., 2023), with its names for them and their arguments."""

import inspect
import json
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ..errors import located, require

_RELATIONS = ("less than", "at least")
_POSTSCRIPTS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}
_ABBREVIATION = re.compile(
    r"\W*(mr|mrs|ms|dr|prof|st|jr|sr|vs|inc|ltd|[a-z]|([a-z]\.)+[a-z])\.", re.IGNORECASE
)


def ifeval(
    completion: str, instruction_id_list: Any, kwargs: Any, *, loose: bool = False, every: bool = False
) -> float:
    """The share of the row's instructions that the reply follows; with `every`, 1 only if it follows all.

    `loose` also accepts the reply without its first line, its last line or its asterisks.
    """
    texts = [completion.rpartition("</think>")[2]]
    if loose:
        lines = texts[0].split("\n")
        texts += ["\n".join(kept).strip() for kept in (lines[1:], lines[:-1], lines[1:-1])]
        texts += [text.replace("*", "") for text in texts]
    checks = instructions(instruction_id_list, kwargs)
    followed = [any(check(text) for text in texts if text.strip()) for check in checks]
    return float(all(followed)) if every else sum(followed) / len(followed)


def instructions(names: Any, arguments: Any) -> list[Callable[[str], bool]]:
    """A row's two columns as tests of a text. Raises if they do not describe instructions."""
    with located("The columns instruction_id_list and kwargs must hold JSON lists"):
        names, arguments = (
            json.loads(each) if isinstance(each, str) else each for each in (names, arguments)
        )
    if not (isinstance(names, list) and isinstance(arguments, list) and len(names) == len(arguments) > 0):
        raise ValueError("The columns instruction_id_list and kwargs must be lists of one length, not empty.")
    checks: list[Callable[[str], bool]] = []
    for name, given in zip(names, arguments, strict=True):
        if str(name) not in _CHECKS:
            raise ValueError(f"Found the instruction {name!r}, but IFEval has {', '.join(_CHECKS)}.")
        # In the hub's copy each instruction has the arguments of all, filled with None.
        given = {key: value for key, value in given.items() if value is not None} if given else {}
        wanted = list(inspect.signature(_CHECKS[name]).parameters)[1:]
        if set(given) != set(wanted):
            raise ValueError(f"The instruction {name} has the arguments {list(given)}, but needs {wanted}.")
        for key, value in given.items():
            _check_argument(key, value)
        checks.append(partial(_CHECKS[name], **given))
    return checks


def _check_argument(key: str, value: Any) -> None:
    if key.endswith("relation"):
        fits, needed = value in _RELATIONS, " or ".join(map(repr, _RELATIONS))
    elif key.startswith(("num_", "nth_")) or key.endswith("frequency"):
        fits, needed = isinstance(value, int | float), "a number"
    elif key.endswith("words"):
        fits, needed = isinstance(value, list) and all(isinstance(w, str) for w in value), "a list of words"
    else:
        fits, needed = isinstance(value, str), "text"
    if not fits:
        raise ValueError(f"Found {key}={value!r:.80}, but need {needed}.")


def _holds(count: int, relation: str, threshold: int) -> bool:
    return count < threshold if relation == "less than" else count >= threshold


@cache
def detectors() -> Any:
    """langdetect's profiles, seeded so that a reply always gets the same reward."""
    langdetect = require("langdetect")
    factory = langdetect.DetectorFactory()
    factory.load_profile(langdetect.PROFILES_DIRECTORY)
    factory.set_seed(0)
    return factory


def _language(text: str) -> str | None:
    detector = detectors().create()
    detector.append(text)
    try:
        return detector.detect()
    except require("langdetect").LangDetectException:
        return None  # a reply without letters is in no language


def _sentences(text: str) -> int:
    ends = [
        word.rstrip("\"')]*\N{RIGHT DOUBLE QUOTATION MARK}").endswith((".", "!", "?"))
        and not _ABBREVIATION.fullmatch(word)
        for word in text.split()
    ]
    return sum(ends[:-1]) + 1


def _divided(text: str, divider: str) -> list[str]:
    """The pieces between dividers; none if one in the middle is blank."""
    pieces = [piece.strip() for piece in text.split(divider)]
    return list(filter(None, pieces)) if all(pieces[1:-1]) else []


def _first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [each.split() for each in text.split("\n\n")]
    if sum(map(bool, paragraphs)) != num_paragraphs or not 1 <= nth_paragraph <= num_paragraphs:
        return False
    words = paragraphs[int(nth_paragraph) - 1]
    return bool(words) and re.split("[.,?!'\"]", words[0].lstrip("'\""))[0].lower() == first_word.lower()


def _highlights(text: str) -> int:
    patterns = (r"\*([^\n*]*)\*", r"\*\*([^\n*]*)\*\*")
    return sum(bool(inside.strip()) for pattern in patterns for inside in re.findall(pattern, text))


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(json|Json|JSON)?", "", text.strip()).removesuffix("```"))
    except (ValueError, RecursionError):
        return False
    return True


def _has_title(text: str) -> bool:
    insides = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(inside.lstrip("<").rstrip(">").strip() for inside in insides)


def _has_postscript(text: str, postscript_marker: str) -> bool:
    marker = postscript_marker.strip()
    return bool(re.search(_POSTSCRIPTS.get(marker, re.escape(marker.lower())), text.lower()))


def _has_forbidden(text: str, words: list[str]) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE) for word in words)


_CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": lambda text, keywords: all(word.lower() in text.lower() for word in keywords),
    "keywords:frequency": lambda text, keyword, frequency, relation: _holds(
        text.lower().count(keyword.strip().lower()), relation, frequency
    ),
    "keywords:forbidden_words": lambda text, forbidden_words: not _has_forbidden(text, forbidden_words),
    "keywords:letter_frequency": lambda text, letter, let_frequency, let_relation: _holds(
        text.lower().count(letter.lower()), let_relation, let_frequency
    ),
    "language:response_language": lambda text, language: _language(text) == language,
    "length_constraints:number_sentences": lambda text, num_sentences, relation: _holds(
        _sentences(text), relation, num_sentences
    ),
    "length_constraints:number_paragraphs": lambda text, num_paragraphs: (
        len(_divided(text, "***")) == num_paragraphs
    ),
    "length_constraints:number_words": lambda text, num_words, relation: _holds(
        len(re.findall(r"\w+", text)), relation, num_words
    ),
    "length_constraints:nth_paragraph_first_word": _first_word,
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        len(re.findall(r"\[[^\[\]\n]*\]", text)) >= num_placeholders
    ),
    "detectable_content:postscript": _has_postscript,
    "detectable_format:number_bullet_lists": lambda text, num_bullets: (
        len(re.findall(r"^[^\S\n]*(?:-|\*[^*])", text, re.MULTILINE)) == num_bullets
    ),
    "detectable_format:constrained_response": lambda text: bool(
        re.search(r"My answer is (yes|no|maybe)\.", text)
    ),
    "detectable_format:number_highlighted_sections": lambda text, num_highlights: (
        _highlights(text) >= num_highlights
    ),
    "detectable_format:multiple_sections": lambda text, section_spliter, num_sections: (
        len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d+", text)) >= num_sections
    ),
    "detectable_format:json_format": _is_json,
    "detectable_format:title": _has_title,
    "combination:two_responses": lambda text: len(two := _divided(text, "*" * 6)) == len(set(two)) == 2,
    "combination:repeat_prompt": lambda text, prompt_to_repeat: (
        text.strip().lower().startswith(prompt_to_repeat.strip().lower())
    ),
    "startend:end_checker": lambda text, end_phrase: (
        text.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    ),
    "startend:quotation": lambda text: bool(re.fullmatch(r'".*"', text.strip(), re.DOTALL)),
    "change_case:capital_word_frequency": lambda text, capital_frequency, capital_relation: _holds(
        sum(map(str.isupper, re.findall(r"\w+(?:[-.'/]\w+)*", text))), capital_relation, capital_frequency
    ),
    "change_case:english_capital": lambda text: text.isupper() and _language(text) == "en",
    "change_case:english_lowercase": lambda text: text.islower() and _language(text) == "en",
    "punctuation:no_comma": lambda text: "," not in text,
}
