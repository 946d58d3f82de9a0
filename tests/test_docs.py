"""The docs stay true: their links lead somewhere, their commands and policies are valid, and their Python runs."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml
from markdown_it import MarkdownIt

from benchmarks.support.upstream import Upstream
from kenroute.policies import loading
from tests.support.commands import kenroute

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    targets = [child.attrs.get("href") or child.attrs.get("src") for child in inline]
    return [target for target in targets if target and "://" not in target]


def anchor_of(title):
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")  # as GitHub makes them


def anchors(page):
    parsed = tokens(page)
    titles = [parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open"]
    return set(map(anchor_of, titles))


def test_the_reference_follows_the_code():
    generator = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["reference"](), "run: python docs/generate.py"


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in links(page):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {ROOT / link.partition("#")[0] for link in links(PAGES[0])} == set()


def test_pages_named_in_code_and_policies_exist():
    files = [*ROOT.glob("configs/*.yaml"), *ROOT.glob("kenroute/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    named = {name for file in files for name in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_commands_in_the_docs_use_flags_that_exist():
    scripts = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    commands = re.findall(r"(?:^|&& )\s*kenroute ([^&|>\n]+)", scripts, re.MULTILINE)
    assert len(commands) > 20
    for command in commands:
        name, *arguments = shlex.split(command, comments=True)
        flags = {argument for argument in arguments if argument.startswith("--")}
        assert flags | {"--help"} <= set(re.findall(r"--[\w-]+", kenroute(name, "--help").out)), command


def test_policies_in_the_docs_are_valid(tmp_path):
    found = [yaml.safe_load(block) for page in PAGES for block in blocks(page, "yaml")]
    policies = [policy for policy in found if isinstance(policy, dict) and {"models", "routes"} <= set(policy)]
    assert len(policies) > 3
    for policy in policies:
        assert loading.parse_policy(policy, tmp_path, "the docs", needs_profile=False).routes


def section(link):
    """The text under the heading that a link of the README leads to."""
    name, _, anchor = link.partition("#")
    parts = re.split(r"^#+ (.+)$", (ROOT / name).read_text(encoding="utf-8"), flags=re.MULTILINE)
    return dict(zip(map(anchor_of, parts[1::2]), parts[2::2], strict=True))[anchor]


def test_each_figure_in_the_readme_stands_where_it_links_to():
    text = re.sub(r"^>.*", "", PAGES[0].read_text(encoding="utf-8"), flags=re.MULTILINE)
    figure = r"-?[\d.]+%? \([^()]+ to [^()]+\)"
    linked = re.findall(rf"\[({figure})\]\((docs/[^)]+)\)", text)
    assert len(linked) == len(re.findall(figure, text)) > 0
    assert [(shown, link) for shown, link in linked if shown not in section(link)] == []


def test_the_readme_prints_the_default_policy():
    assert yaml.safe_load(*blocks(PAGES[0], "yaml")) == yaml.safe_load((ROOT / "configs/default.yaml").read_bytes())


def test_the_readme_quotes_what_its_example_prints(tmp_path):
    quoted = " ".join(re.findall(r"^> (.*)", PAGES[0].read_text(encoding="utf-8"), re.MULTILINE))
    done = kenroute("tune", ROOT / "examples/logs", "--out", tmp_path / "tuned")
    assert quoted and quoted in " ".join(done.out.split())


def test_the_tutorial_runs_as_written(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/tutorial.md"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "policy.yaml").write_text(*blocks(page, "yaml"))
    *commands, serve = [shlex.split(line)[1:] for block in blocks(page, "sh") for line in block.splitlines()]

    printed = {}
    for command in commands:
        done = kenroute(*command)
        assert done.code == 0, done.err
        printed[command[0]] = done.out + done.err
    assert "Heron" in printed["ask"] and "security.html" in printed["ask"]
    assert "cannot be calibrated" not in printed["sweep"]
    exec(*blocks(page, "python"), {})
    assert re.search("Heron.* retrieve True\n.*Paris", capsys.readouterr().out)

    arguments = ["0" if argument == "8000" else argument for argument in serve]  # any free port
    with subprocess.Popen([sys.executable, "-m", "kenroute", *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while "ready" not in said:
                said += server.stderr.readline() or pytest.fail(said)
            body = {"model": "kenroute", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
            reply = httpx.post(re.search(r"http://[\d.:]+", said)[0] + "/v1/chat/completions", json=body, timeout=60)
        finally:
            server.terminate()
    assert reply.json()["kenroute"]["policy_hash"] == loading.load_policy("report/policy.yaml").hash


@pytest.fixture
def small_default(monkeypatch, write_policy):
    """The default policy, on a model that is small enough for a test."""
    policy = write_policy(
        models={"small": {"hf": SMALL}},
        retrievers={"docs": {"top_k": 1}},
        generation={"system": "Give only the answer, in a few words.", "max_tokens": 12},
        routes=[{"name": "direct", "model": "small"}],
    )
    monkeypatch.setattr(loading, "presets", lambda: {"default": policy})


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr("sys.argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_readmes_python_runs(small_default, capsys):
    exec("\n".join(blocks(PAGES[0], "python")), {})
    assert "Paris" in capsys.readouterr().out


def test_the_quickstart_cites_the_handbook(small_default, monkeypatch, capsys):
    run_example(monkeypatch, "quickstart.py")
    assert "handbook/leave.md" in capsys.readouterr().out


def test_the_langchain_example_runs(write_policy, monkeypatch, capsys):
    with Upstream(lambda request: request.question.upper()) as server:
        models = {"echo": {"url": server.url, "name": "echo", "parameters": "1B"}}
        policy = write_policy(models=models, routes=[{"name": "echo", "model": "echo"}])
        run_example(monkeypatch, "langchain_chain.py", str(policy))
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("FRANCE", "JAPAN", "ITALY", "FIRST SCHOOL"))


def test_the_remote_example_escalates(tiny, monkeypatch, capsys):
    with Upstream("Bram Stoker") as server:
        run_example(monkeypatch, "remote_tier.py", server.url, "large", "Who wrote Dracula?", "--small", tiny())
    assert "Bram Stoker\ncost:" in capsys.readouterr().out


def test_the_learning_example_gets_cheaper(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/learning.py", tmp_path / "state"], capture_output=True, text=True
    )
    costs = [float(cost) for cost in re.findall(r"\$([\d.]+) for the answers", done.stdout)]
    assert done.returncode == 0 and costs[-1] < costs[0] and "Quality changed by" in done.stdout, done.stdout


def test_the_sweep_example_writes_a_policy(write_policy, tmp_path, monkeypatch, capsys):
    def small(request):
        return "even" if len(request.question) < 20 else "unsure"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.input", lambda question: "y")
    rows = [f"Is {2 * n} even or odd{' then' * (n % 2) * 3}?,even\n" for n in range(80)]
    Path("questions.csv").write_text("question,answer\n" + "".join(rows))
    with Upstream(small) as cheap, Upstream(lambda request: "odd" if "7" in request.question else "even") as strong:
        models = {
            "small": {"url": cheap.url, "name": "small", "parameters": "1B"},
            "large": {"url": strong.url, "name": "large", "parameters": "70B"},
        }
        policy = write_policy(models=models, routes=[{"name": name, "model": name} for name in models])
        run_example(monkeypatch, "cost_against_accuracy.py", "questions.csv", str(policy))
    assert "always large" in capsys.readouterr().out
    assert loading.load_policy("report/policy.yaml").routes
