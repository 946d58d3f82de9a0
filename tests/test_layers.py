"""Imports go down the layers, and the light entry points stay light."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import kenroute

PACKAGE = Path(kenroute.__file__).parent
LAYERS = [
    "markup",
    "messages",
    "grading",
    "signals",
    "models",
    "retrievers",
    "policies",
    "fitting",
    "measures",
    "cascades",
    "default",
    "router",
    "integrations",
    "evaluation",
    "learning",
    "serving",
    "cli",
]
HEAVY = {"torch", "transformers", "faiss", "scipy", "sklearn", "langchain_core", "matplotlib", "lightgbm"}


def height(parts):
    return LAYERS.index(parts[0]) if parts and parts[0] in LAYERS else -1  # the ground floor


def imported(path, annotations=True):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    if not annotations:
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}: use absolute imports"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_down():
    assert {p.parent.name for p in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    upward = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in PACKAGE.rglob("*.py")
        if path.name not in ("__init__.py", "__main__.py")  # they hold only lazy exports
        for name in imported(path)
        if name.startswith("kenroute.") and height(name.split(".")[1:]) > height(path.relative_to(PACKAGE).parts)
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    modules = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {}
    for module, path in modules.items():
        names = list(imported(path, annotations=False))
        graph[module] = modules.keys() & {*names, *(name.rpartition(".")[0] for name in names)}
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules)  # raises CycleError


@pytest.mark.parametrize("arguments", [["--help"], ["check", "default"], ["check", "four-actions"], ["ask", "--help"]])
def test_help_and_check_import_nothing_heavy(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kenroute", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-500:]
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in modules and not modules & HEAVY


def test_importing_needs_no_key_no_connection_and_no_torch():
    code = (
        "import sys; sys.addaudithook(lambda event, _: event == 'socket.connect' and sys.exit('connected'));"
        "from kenroute import ChatRouter, FaissRetriever, KenrouteError, Router; assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], env={}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
