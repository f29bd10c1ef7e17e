"""Links that the site has and the Markdown lacks: to the reference, and to files outside docs/."""

import posixpath
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from . import api, commands, names, settings

_FENCE = r"^ *(?P<fence>```+).*?^ *(?P=fence)"
_LINK = r"\[(?P<text>(?:`[^`\n]*`|[^\]`])*)\]\((?P<target>[^)\s]*)\)"


def _relative(target: str, page: str) -> str:
    return posixpath.relpath(target, posixpath.dirname(page) or ".")


def _outside(target: str, page: str) -> Path | None:
    """The repository's file or folder that a link of `page` names, if that is no part of the site."""
    if not target.startswith("../"):
        return None
    path = Path(posixpath.normpath(posixpath.join("docs", posixpath.dirname(page), target.partition("#")[0])))
    return path if path.parts[0] != "docs" and (names.ROOT / path).exists() else None


def _source_page(path: Path) -> str:
    return f"source/{path.as_posix()}.md"


def source_pages(page: str, markdown: str) -> dict[str, str]:
    """A page for each file that `page` links to outside docs/, and for each file in such a folder."""
    found = {}
    for path in filter(None, (_outside(link["target"], page) for link in re.finditer(_LINK, markdown))):
        files, title = [path], "---\nsearch: {{exclude: true}}\nhide: [toc]\n---\n# {}\n\n"
        if (names.ROOT / path).is_dir():
            files = sorted(path / each.name for each in (names.ROOT / path).iterdir() if each.is_file())
            listed = "".join(f"- [`{file.name}`]({path.name}/{file.name}.md)\n" for file in files)
            found[_source_page(path)] = title.format(f"`{path.name}/`") + listed
        for file in files:
            code = (
                f'``````{file.suffix[1:]} title="{file.as_posix()}"\n{(names.ROOT / file).read_text("utf-8")}'
            )
            found[_source_page(file)] = f"{title.format(f'`{file.name}`')}{code.rstrip()}\n``````\n"
    return found


def to_sources(page: str, markdown: str) -> str:
    def replaced(match: re.Match[str]) -> str:
        path = match["target"] and _outside(match["target"], page)
        return f"[{match['text']}]({_relative(_source_page(path), page)})" if path else match[0]

    return re.sub(f"{_FENCE}|{_LINK}", replaced, markdown, flags=re.M | re.S)


@cache
def _entries() -> dict[str, list[str]]:
    """The entries of the reference that a piece of code may stand for."""
    found = defaultdict(list)
    for path in names.objects():
        module, _, name = path.rpartition(".")
        # A bare word such as `load` or `record` may mean anything.
        spellings = {
            path,
            f"{module.rpartition('.')[2]}.{name}",
            *[name] * (not re.fullmatch("[a-z]+", name)),
        }
        for spelling in spellings:
            found[spelling].append(f"{api.page_of(module)}#{path}")
    for path in names.modules():
        found[path].append(api.page_of(path))
    for name in settings.algorithms():
        found[name].append(settings.page_of(name))
    for name in commands.commands():
        found[f"rl {name}"].append(f"reference/commands.md#rl-{name}")
    return dict(found)


def _entry(code: str, markdown: str) -> str | None:
    """Of two entries with one name, such as `Categorical`, that of the package that the page names most."""
    entries = _entries().get(re.sub(r"\(.*\)$", "", code), [])
    counts = [markdown.count(re.split(r"[.#]", posixpath.basename(entry))[0]) for entry in entries]
    best = [entry for entry, count in zip(entries, counts, strict=True) if count == max(counts)]
    return best[0] if len(best) == 1 else None


def to_reference(page: str, markdown: str) -> str:
    """Links each name in backticks to its entry, unless it is someone else's, as in "TorchRL's `Actor`"."""

    def replaced(match: re.Match[str]) -> str:
        entry = match["code"] and _entry(match["code"], markdown)
        return f"[{match[0]}]({_relative(entry, page)})" if entry else match[0]

    foreign = r"[A-Z][\w .]{0,15}'s\s`[^`]+`"
    pattern = rf"{_FENCE}|^#[^\n]*|{_LINK}|{foreign}|`(?P<code>[^`]+)`"
    return re.sub(pattern, replaced, markdown, flags=re.M | re.S)
