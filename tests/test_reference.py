"""The generated pages of the manual say what the code says. `nox -s docs` checks that they build."""

import re

import pytest
from public_surface import parsed, recorded

from manual import api, commands, links, names, settings, text


def row(page, first_cell):
    (found,) = re.findall(rf"^\| `{first_cell}` \| (.*) \|$", page, re.M)
    return found.split(" | ")


@pytest.fixture(scope="module")
def algorithm_pages():
    return settings.pages()


def test_every_recorded_name_has_an_entry():
    entries = set(re.findall(r"^::: (\S+)", "\n".join(api.pages().values()), re.M))
    for package in names.PACKAGES:
        for owner, members in parsed(recorded(package)).items():
            if owner.startswith("rl_"):
                assert {f"{owner}.{name}" for name in members} <= entries | set(names.modules())


def test_every_recorded_setting_is_on_its_algorithms_page(algorithm_pages):
    for algorithm, flags in parsed(recorded("algorithms")).items():
        expected = {re.split("[=!]", flag)[0][2:].replace("-", "_") for flag in flags}
        listed = re.findall(r"^\| `(\w+)` \|.*<small>", algorithm_pages[settings.page_of(algorithm)], re.M)
        assert sorted(listed) == sorted(expected)


def test_every_recorded_flag_is_in_the_reference():
    page = commands.page() + settings.index()
    for flags in parsed(recorded("commands")).values():
        for flag in (re.split("[=!]", flag)[0] for flag in flags if flag.startswith("--")):
            assert f"| `{flag}" in page or f"| `{flag[2:].replace('-', '_')}` |" in page


def test_a_setting_shows_its_algorithms_own_default_and_what_it_takes(algorithm_pages):
    shared = (
        algorithm_pages[settings.page_of("ppo")]
        .partition("## Envs and networks")[2]
        .partition("## Ranges")[0]
    )
    assert row(shared, "env")[0] == "required"
    assert row(shared, "normalize_observations")[0] == "`true`"
    assert row(settings.index(), "normalize_observations")[0] == "`false`"
    assert row(shared, "gamma")[1].endswith("<small>number ≥&nbsp;0 and ≤&nbsp;1</small>")
    assert row(shared, "memory")[1].endswith("<small>`none`, `lstm`, `gru`, `transformer`</small>")


def test_help_text_is_not_read_as_markdown_or_html():
    assert text.escaped("a|b <c> *d* `e_f`, as '{g: [1]}'") == r"a\|b &lt;c&gt; \*d\* `e_f`, as `'{g: [1]}'`"


@pytest.mark.parametrize(
    ("markdown", "target"),
    [
        ("`NStep(3, 0.9)`", "reference/api/rl_buffers.md#rl_buffers.NStep"),
        ("`datasets.load`", "reference/api/rl_buffers.datasets.md#rl_buffers.datasets.load"),
        ("rl_specs has `Categorical`", "reference/api/rl_specs.md#rl_specs.Categorical"),
        ("`rl eval`", "reference/commands.md#rl-eval"),
        ("`td3-bc`", "reference/settings/td3-bc.md"),
    ],
)
def test_a_name_in_backticks_links_to_its_entry(markdown, target):
    assert links.to_reference("page.md", markdown).endswith(f"`]({target})")


@pytest.mark.parametrize(
    "markdown",
    ["`load`", "`Categorical`", "TorchRL 0.15's `Collector`", "# `ppo`", "[`ppo`](a.md)", "```\n`ppo`\n```"],
)
def test_what_is_ambiguous_or_not_ours_or_not_prose_gets_no_link(markdown):
    assert links.to_reference("page.md", markdown) == markdown


def test_a_link_out_of_docs_leads_to_a_page_with_the_file():
    markdown = "[it](../examples/pqn.py) and [none](../examples/missing.py)"
    assert links.to_sources("page.md", markdown) == markdown.replace(
        "../examples/pqn.py", "source/examples/pqn.py.md"
    )
    (page,) = links.source_pages("page.md", markdown).items()
    assert page[0] == "source/examples/pqn.py.md"
    assert (names.ROOT / "examples/pqn.py").read_text("utf-8") in page[1]
