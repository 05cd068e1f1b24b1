"""The public names and signatures are a promise. `python tests/test_public_api.py` prints today's."""

import importlib
import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hooklib as hl
from hooklib.core.source import show

FIXTURES = Path(__file__).parent / "fixtures"
MODULES = [
    "hooklib",
    "hooklib.schedules",
    *(f"hooklib.adapters.{host}" for host in ("lightning", "transformers", "ignite", "optuna")),
]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(
        inspect.Signature(
            [
                p.replace(annotation=p.empty, default=_Shown(p.default))
                if p.default is not p.empty
                else p.replace(annotation=p.empty)
                for p in parameters
            ]
        )
    )


class _Shown:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return show(self.value)


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield path + (signature(value) if inspect.isfunction(value) else "")
            elif issubclass(value, Exception):
                yield f"{path}: {', '.join(base.__name__ for base in value.__bases__)}"
            else:
                yield path + (signature(value.__init__) if inspect.isfunction(value.__init__) else "")
                yield from members(path, value)


def members(path, cls):
    for name, member in inspect.getmembers(cls):
        function = getattr(member, "fget", member)
        ours = (
            inspect.isfunction(function)
            and function.__module__.startswith("hooklib")
            and not name.startswith(("_", "on_"))
        )
        inherited = any(getattr(hl, base.__name__, None) is base and hasattr(base, name) for base in cls.__mro__[1:])
        if ours and not inherited:
            yield f"{path}.{name}" + ("" if isinstance(member, property) else signature(member))


def test_the_public_surface_is_as_promised():
    assert list(surface()) == (FIXTURES / "public-api.txt").read_text().splitlines()


def test_nothing_else_is_offered():
    assert set(dir(hl)) == {*hl.__all__, "__version__"}


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_users_script_passes_with_useful_types(checker):
    if checker == "pyright" and not shutil.which("node"):
        pytest.skip("pyright needs Node.js")
    shutil.copy(FIXTURES / "typed_script.py", "script.py")
    Path("hooklib").symlink_to(Path(hl.__file__).parent)  # checkers cannot follow an editable install
    options = {"mypy": ["--strict", "--follow-imports=silent"], "pyright": ["--pythonpath", sys.executable]}[checker]
    environment = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it looks for a newer release
    result = subprocess.run(
        [sys.executable, "-m", checker, *options, "script.py"], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stdout


if __name__ == "__main__":
    print(*surface(), sep="\n")
