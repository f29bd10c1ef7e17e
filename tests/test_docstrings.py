"""Every public name has a docstring, which names what it takes. The reference is made of these."""

import inspect
import re
from functools import cached_property

import pytest

from manual import names


def members(cls):
    """Each member of `cls`, with the docstring that it or a base gives it, or ""."""
    found = {}
    for base in names.lineage(cls):
        for name, text in names.documented(base).items():
            found[name] = found.get(name) or text
    return found


def class_text(cls):
    """What the reference says of a class's parameters, in its own entry or in that of a public base."""
    parts = [names.description(base) for base in names.lineage(cls) if names.public_path(base)]
    fields = [name for name, text in members(cls).items() if text and not is_method(cls, name)]
    return " ".join([*parts, *fields, members(cls).get("__init__", "")])


def is_method(cls, name):
    member = inspect.getattr_static(cls, name, None)
    return inspect.isfunction(member) or isinstance(
        member, classmethod | staticmethod | property | cached_property
    )


def gaps(path, value):
    if not names.docstring(value):
        yield f"{path} has no docstring"
    text = class_text(value) if inspect.isclass(value) else inspect.getdoc(value) or ""
    # A module may explain once what all its names take. `device` and `dtype` mean what they do in torch.
    shared = re.findall(r"`(\w+)`", names.modules()[path.rpartition(".")[0]].__doc__)
    text = " ".join([text, *shared, "device", "dtype"])
    if missing := [name for name in names.parameters(value) if not names.mentions(text, name)]:
        yield f"{path} does not mention {', '.join(missing)}"
    for name, docstring in members(value).items() if inspect.isclass(value) else ():
        # What a call of a module takes and gives is in the docstring of its class.
        if (
            is_method(value, name)
            and names.is_public_member(value, name)
            and name != "forward"
            and not docstring
        ):
            yield f"{path}.{name} has no docstring"


@pytest.mark.parametrize("module", names.modules())
def test_every_public_name_has_a_docstring_that_names_its_parameters(module):
    assert names.modules()[module].__doc__
    found = [
        gap
        for path, value in names.objects().items()
        if path.rpartition(".")[0] == module
        if inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
        for gap in gaps(path, value)
    ]
    if found:
        pytest.fail("\n".join(found), pytrace=False)


def test_a_missing_docstring_and_an_unexplained_parameter_are_found():
    def bare(): ...

    def partial(low, high, **options):
        """A number from `low` up."""

    assert list(gaps("rl_specs.bare", bare)) == ["rl_specs.bare has no docstring"]
    assert list(gaps("rl_specs.partial", partial)) == ["rl_specs.partial does not mention high"]
