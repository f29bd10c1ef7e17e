"""Adds the generated pages to the manual while MkDocs builds it. mkdocs.yml names this file."""

import logging
import re
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from manual import api, commands, inheritance, links, names, settings

# These pages have their first lines in docs/, and the rest from the code.
CONTINUED = {
    "reference/api.md": api.index,
    "reference/commands.md": commands.page,
    "reference/settings.md": settings.index,
}


def on_config(config: MkDocsConfig) -> None:
    children = {
        "reference/api.md": [{path: api.page_of(path)} for path in names.modules()],
        "reference/settings.md": [{name: settings.page_of(name)} for name in settings.algorithms()],
    }

    def expanded(item: Any) -> Any:
        if isinstance(item, list):
            return [expanded(each) for each in item]
        if isinstance(item, dict):
            return {title: expanded(each) for title, each in item.items()}
        return [{"Overview": item}, *children[item]] if item in children else item

    config.nav = expanded(config.nav)


def on_files(files: Files, config: MkDocsConfig) -> None:
    handler = config.plugins["mkdocstrings"].get_handler("python")
    handler.global_options["extensions"] = [f"{inheritance.__name__}:Inheritance"]
    handler.global_options["preload_modules"] = names.PACKAGES
    generated = api.pages() | settings.pages()
    written = {file.src_uri: file.content_string for file in files.documentation_pages()}
    for page, markdown in (written | generated).items():
        generated |= links.source_pages(page, markdown)
    for page, markdown in generated.items():
        files.append(File.generated(config, page, content=markdown))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    path = page.file.src_uri
    if path in CONTINUED:
        return f"{markdown}\n{CONTINUED[path]()}"
    markdown = links.to_sources(path, markdown)
    return markdown if page.file.generated_by else links.to_reference(path, markdown)


def on_post_page(output: str, page: Page, **_: Any) -> None:
    for address in re.findall(
        r'<(?:img|script|link|iframe)\b[^>]*?(?:src|href)="((?:https?:)?//[^"]*)', output
    ):
        logging.getLogger("mkdocs").warning(
            f"{page.file.src_uri} would fetch {address}. Put the file in docs/."
        )
