"""The benchmarks still run, and stay apart from the tests. No time is asserted."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = sorted(path for path in (ROOT / "benchmarks").rglob("*.py") if path.name != "__init__.py")
# The scripts that need no real model, data or other program: tiny arguments, and a figure that each must print.
TINY = {
    "papers.convergence": ("--samples 4 --seeds 3", r"\| Masked, \d\.\d+ \| 4 \| \d\.\d+"),
    "routing.cap": ("--requests 20 --cap 1 --seeds 1", r"\d+\.\d+% of the cap"),
    "routing.certificate": ("--simulations 1 --population 1000", r"about 0\.11 \| \d\.\d+ \| \d\.\d+"),
    "speed.import_log": ("--megabytes 1", r"\d+ calls: \d+ CPU seconds"),
    "speed.search": ("--passages 1000 --queries 5 --timed 2", r'"recall_at_10": \d\.\d+'),
    "speed.sweep": ("--rows 60 --width 4", r"\| 60 \| \d+\.\d"),
    "speed.sweep_routes": ("--routes 2 --kinds hosted --rows 60", r"\| hosted \| 2 \| \d+ \| \d+"),
}


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def imports_under(folder):
    """(the importing module, the dotted name that it imports), from any depth of each file."""
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module_of(path), parent + alias.name) for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("benchmarks", r"tests\b"),
        ("benchmarks/support", r"benchmarks\b(?!\.support\b)"),
        ("tests", r"benchmarks\b(?!\.support\b)"),
        ("kenroute", r"(benchmarks|tests)\b"),
    ],
)
def test_only_support_is_shared(folder, forbidden):
    found = list(imports_under(folder))
    assert found and [(module, name) for module, name in found if re.match(forbidden, name)] == []


@pytest.mark.parametrize("path", FILES, ids=module_of)
def test_a_module_imports_and_a_script_gives_its_command(path, monkeypatch, capsys):
    if path.stem == "search":
        pytest.importorskip("faiss")
    if "__main__" not in path.read_text(encoding="utf-8"):
        assert runpy.run_path(str(path))["__doc__"]
        return
    monkeypatch.setattr(sys, "argv", [str(path), "--help"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(path), run_name="__main__")
    assert stopped.value.code == 0
    assert f"python -m {module_of(path)}" in capsys.readouterr().out


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_run_prints_its_figure(name):
    if name == "speed.search":
        pytest.importorskip("faiss")
    arguments, figure = TINY[name]
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(figure, done.stdout), done.stdout
