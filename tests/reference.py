"""`python tests/reference.py > docs/reference.md` writes the reference from the docstrings."""

import importlib
import inspect
import re

from test_public_api import MODULES, members, signature

INTRODUCTION = """\
# Reference

Every public name, with its docstring. `help()` shows the same, with examples. `make reference` writes this page.
"""


def prose(value):
    """The docstring in Markdown, without its examples."""
    text = (inspect.getdoc(value) or "").partition(">>>")[0].strip()
    text = re.sub(r"\n {8}", " ", text).replace("Args:\n", "")
    return re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)


def call(name, function):
    arguments = signature(function) if inspect.isfunction(function) else ""
    return name + re.sub(r"^\(self(, /)?(, )?", "(", arguments)


def entry(name, value):
    is_class = inspect.isclass(value)
    lines = [f"### {name}", "", f"`{call(name, value.__init__ if is_class else value)}`", "", prose(value), ""]
    if is_class and not issubclass(value, Exception):
        for line in members(name, value):
            short = line.partition("(")[0].partition(".")[2]
            member = getattr(value, short)
            lines += [f"**`.{call(short, member)}`** {prose(member)}", ""]
    return "\n".join(lines)


def page():
    parts = [INTRODUCTION]
    seen = []
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## {module.__name__}\n")
        for name in sorted(module.__all__, key=str.casefold):
            value = getattr(module, name)
            if inspect.ismodule(value):
                continue
            first = next((known for known, other in seen if other is value), None)
            parts.append(f"### {name}\n\nThe same as `{first}`.\n" if first else entry(name, value))
            seen.append((f"{module.__name__}.{name}", value))
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
