"""Write docs/api.md from the package's `__all__` lists and docstrings: `python docs/make_api.py`.

The page is also the list of what has been released, so this refuses to drop a name or to change an argument.
"""

import enum
import functools
import inspect
import itertools
import re
from pathlib import Path

import microdl

PAGE = Path(__file__).with_name("api.md")
HEADER = """# API reference

Every public name, with its arguments and the start of its docstring; `help(name)` gives the rest.
`python docs/make_api.py` writes this page.
"""


class Source(str):
    """Text that `repr` leaves as it is."""

    __repr__ = str.__str__


def is_ours(value):
    """Whether microdl defines this class or function."""
    return str(getattr(value, "__module__", "")).startswith("microdl")


def default_of(parameter):
    """A default value, without the address or path that some print."""
    value = parameter.default
    if inspect.isroutine(value) or inspect.ismodule(value):
        return Source(value.__name__)
    return Source(str(value)) if isinstance(value, enum.Enum) else Source("...") if " at 0x" in repr(value) else value


def arguments_of(value, is_method):
    """The signature without its annotations, or nothing for what has none."""
    if inspect.isclass(value):  # what signature() says of a class varies with the version of Python
        if hasattr(value, "_fields"):
            return f"({', '.join(value._fields)})"
        makers = [each for each in (value.__init__, value.__new__) if is_ours(each)]
        return arguments_of(makers[0], True) if makers else ""
    if isinstance(value, (staticmethod, classmethod)):
        value, is_method = value.__func__, isinstance(value, classmethod)
    if not callable(value):
        return ""
    parameters = list(inspect.signature(value).parameters.values())[is_method:]
    return str(
        inspect.Signature([each.replace(annotation=each.empty, default=default_of(each)) for each in parameters])
    )


def summary_of(value):
    """The first paragraph of an object's own docstring, on one line."""
    doc = value.__doc__ if value.__doc__ != type(value).__doc__ else None
    text = " ".join((doc or "").strip().split("\n\n")[0].split())
    text = text.partition("): ")[2] if text.startswith(f"{getattr(value, '__name__', '')}(") and "): " in text else text
    pieces = text.split("`")  # outside code, these marks would be read as Markdown
    pieces[::2] = [piece.replace("*", r"\*").replace("<", "&lt;") for piece in pieces[::2]]
    return "`".join(pieces)


def entry(name, value, indent=""):
    """One line of a list."""
    return f"{indent}- `{name}{arguments_of(value, bool(indent))}`: {summary_of(value)}".removesuffix(": ")


@functools.cache
def public_classes(module=microdl):
    """Those that have an entry of their own."""
    values = [getattr(module, name) for name in module.__all__]
    return set(filter(inspect.isclass, values)).union(*map(public_classes, filter(inspect.ismodule, values)))


def documented_members(cls):
    """The public methods and properties of a class, but for those it has from a public base."""
    members = {}
    for base in cls.__mro__:
        if base is not cls and (base in public_classes() or not is_ours(base)):
            break
        members = {**vars(base), **members}
    return sorted((name, each) for name, each in members.items() if name[0] != "_" and summary_of(each))


def sections(module, path, homes):
    """(path, lines) for a module and then for each public module in it."""
    public = {name: getattr(module, name) for name in sorted(module.__all__, key=lambda name: (name.lower(), name))}
    lines = [summary_of(module), ""]
    for name, value in public.items():
        if inspect.isclass(value) and homes.setdefault(value, f"{path}.{name}") != f"{path}.{name}":
            lines.append(f"- `{name}`: The same as `{homes[value]}`.")
        elif not inspect.ismodule(value):
            lines.append(entry(name, value))
            lines += [entry(*member, "  ") for member in documented_members(value)] if inspect.isclass(value) else []
    yield path, lines
    for name, value in public.items():
        if inspect.ismodule(value):
            yield from sections(value, f"{path}.{name}", homes)


def render():
    """The text of the page."""
    found = dict(sections(microdl, "microdl", {}))
    contents = " ·\n".join(f"[{path.removeprefix('microdl.')}](#{path.replace('.', '')})" for path in found)
    return (
        "\n\n".join([HEADER + "\n" + contents, *(f"## {path}\n\n" + "\n".join(found[path]) for path in found)]) + "\n"
    )


def signatures(page):
    """The arguments of each name on a page, by its full path."""
    found = {}
    for heading, indent, name, arguments in re.findall(r"^## (\S+)|^( *)- `(\w+)(?:\((.*?)\))?`", page, re.MULTILINE):
        if heading:
            module = owner = heading
            continue
        path = f"{owner if indent else module}.{name}"
        owner = owner if indent else path
        found[path] = arguments.split(", ") if arguments else []
    return found


def withdrawn(old_page, new_page):
    """The names that are gone, or that have lost, renamed or moved an argument or changed a default."""

    def still_takes(old, new):
        positional = list(itertools.takewhile(lambda each: not each.startswith("*"), old))
        named = {each for each in old if not each.startswith("*")}  # a `*args` may give way to real arguments
        return new is not None and new[: len(positional)] == positional and named <= set(new)

    current = signatures(new_page)
    return [path for path, arguments in signatures(old_page).items() if not still_takes(arguments, current.get(path))]


if __name__ == "__main__":
    text = render()
    if lost := withdrawn(PAGE.read_text(encoding="utf-8"), text):
        raise SystemExit(f"released names and arguments must stay as they are: {', '.join(lost)}")
    PAGE.write_text(text, encoding="utf-8")
