"""The public names and signatures are a promise. `python tests/test_public_api.py` prints today's."""

import ast
import importlib
import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hooklib as hl
import hooklib.adapters
from hooklib.core.text.reprs import show

FIXTURES = Path(__file__).parent / "fixtures"
HOSTS = ("lightning", "transformers", "ignite", "optuna", "keras", "skorch")
os.environ["KERAS_BACKEND"] = "torch"
MODULES = [
    "hooklib",
    "hooklib.schedules",
    "hooklib.tensors",
    "hooklib.adapters",
    *(f"hooklib.adapters.{host}" for host in HOSTS),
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


def documented():
    """Each public function, class and method: its path, its docstring, and the function that has its arguments."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                yield name, value.__doc__, value
            elif inspect.isclass(value):
                yield name, value.__doc__, value.__init__
                for line in members(name, value):
                    path = line.partition("(")[0]
                    member = getattr(value, path.partition(".")[2])
                    yield path, inspect.getdoc(member), getattr(member, "fget", member)


def test_help_explains_every_argument():
    unexplained = []
    for path, text, function in documented():
        arguments = inspect.signature(function).parameters if inspect.isfunction(function) else ()
        prose = (text or "").partition(">>>")[0]
        unexplained += [path] if not prose else []
        for argument in arguments:
            if argument != "self" and not re.search(rf"^ +{argument}: \S|`{argument}`", prose, re.MULTILINE):
                unexplained.append(f"{path}({argument})")
    assert unexplained == []


PACKAGE = Path(hl.__file__).parent
BUILT_IN_HOOKS = [
    *PACKAGE.glob("algorithms/*.py"),
    *PACKAGE.glob("monitors/*.py"),
    *PACKAGE.glob("reporting/*.py"),
    PACKAGE / "comparing/behind.py",
    *(PACKAGE / "adapters" / f"{host}.py" for host in HOSTS),
]
# Checks, names and wording, the reading of logs, URLs, and one another:
SHARED = (
    r"hooklib\.(core\.(checks|errors|habits|metrics|metric_names|text)|comparing\.runs|backend\.stores"
    r"|algorithms|monitors|reporting|adapters\.(kept_folders|patches|transformers_saver))\b"
)
INHERITED = [*dir(hl.TrainerHook), *hl.TrainerHook.__annotations__]


def back_doors(source):
    """The imports from hooklib, and the private attributes of other objects, that a user's hook could not use."""
    public = [getattr(module, name) for module in (hl, hl.adapters) for name in module.__all__]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("hooklib."))
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("hooklib")):
            for path in (f"{node.module}.{alias.name}" for alias in node.names):
                if not re.match(SHARED, path) and not any(pkgutil.resolve_name(path) is one for one in public):
                    yield path
        elif isinstance(node, ast.Attribute) and re.match(r"_[a-zA-Z]", node.attr):
            owner = ast.unparse(node.value)
            on_torch = owner.startswith(("torch", "nn.", "grad", "parameter", "trainer"))
            if node.attr in INHERITED or not (owner in ("self", "super()") or on_torch):
                yield f"{owner}.{node.attr}"


@pytest.mark.parametrize("path", BUILT_IN_HOOKS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_built_in_hooks_use_only_what_a_user_may(path):
    assert list(back_doors(path.read_text())) == []


def test_a_back_door_is_found():
    source = "from hooklib.backend import weights\ndef f(self, event):\n    self._source = event._divisor"
    assert sorted(back_doors(source)) == ["event._divisor", "hooklib.backend.weights", "self._source"]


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
