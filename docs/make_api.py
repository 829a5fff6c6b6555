"""Writes docs/api.md from the docstrings of the public names: python -m docs.make_api."""

import inspect
import re
from pathlib import Path

import structlearn

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Every public name, from its docstring. B is the batch size, T a length, K the number of labels, and
n the number of examples. A class also has the methods of its base.
"""


def _signature(function):
    """The parameters and their defaults, without annotations."""
    signature = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    kept = [p for p in kept if p.name != "self" and not p.name.startswith("_")]
    return str(signature.replace(parameters=kept, return_annotation=signature.empty))


def _text(docstring):
    """A docstring as Markdown, in which the entries of a section make a list."""
    text, prompt, example = inspect.cleandoc(docstring).partition(">>> ")
    text = re.sub(r"^(Args|Attributes):$", r"\1:\n", text, flags=re.M)
    text = re.sub(r"^    ([\w, ]+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^ {8}", "  ", text, flags=re.M)
    return f"{text}```text\n{prompt}{example}\n```" if prompt else text


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("structlearn")


def _members(cls, public):
    """The documented methods of a class, with those that it has from private bases."""
    seen = set()
    for base in cls.__mro__:
        if base is not cls and (base in public or not _is_ours(base)):
            break
        for name, member in vars(base).items():
            routine = inspect.isroutine(member) or isinstance(member, property)
            if routine and member.__doc__ and not name.startswith("_") and name not in seen:
                seen.add(name)
                found = getattr(cls, name)
                yield name + (_signature(found) if callable(found) else ""), member.__doc__


def _entry(name, value, public):
    is_error = inspect.isclass(value) and issubclass(value, BaseException)
    shown = "" if is_error or inspect.isabstract(value) else _signature(value)
    yield f"### `{name}`\n"
    if inspect.isclass(value):
        bases = [base for base in value.__mro__[1:] if base in public or is_error]
        bases = value.__bases__ if is_error else bases[:1]
        kind = f", a subclass of `{'` and `'.join(b.__name__ for b in bases)}`" if bases else ""
        yield f"`class {value.__name__}{shown}`{kind}\n"
    else:
        yield f"`{value.__name__}{shown}`\n"
    yield _text(value.__doc__) + "\n"
    if inspect.isclass(value):
        for title, docstring in _members(value, public):
            yield f"#### `.{title}`\n\n{_text(docstring)}\n"


def render():
    """The whole page."""
    top = {name: getattr(structlearn, name) for name in sorted([*structlearn.__all__, "hf"])}
    sections = {"sl": {name: v for name, v in top.items() if not inspect.ismodule(v)}}
    for name, module in top.items():
        if inspect.ismodule(module):
            sections[f"sl.{name}"] = {member: getattr(module, member) for member in module.__all__}
    public = [value for members in sections.values() for value in members.values()]
    lines = [INTRODUCTION]
    for prefix, members in sections.items():
        lines.append(f"## `{prefix}`\n")
        for name, value in members.items():
            lines += _entry(f"{prefix}.{name}", value, public)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
