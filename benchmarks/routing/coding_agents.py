"""Claude Code and Codex, with their default settings, each through `kenroute serve` to stand-ins of all three APIs.

python -m benchmarks.routing.coding_agents --claude PATH --codex PATH

Each does ten tool turns. The cheap model breaks one, which must escalate. Both programs call home, so the script moves
into a network namespace with no way out.
"""

import argparse
import itertools
import json
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.support.apis import RATES, StandIn, Turn, api_of, results_in
from benchmarks.support.reporting import read_jsonl
from benchmarks.support.servers import isolate, kenroute_serve
from benchmarks.support.upstream import Upstream

APIS, TURNS, BROKEN = ("chat", "responses", "messages"), 10, 4


def coder(request):
    sent, done = json.dumps(request.body), results_in(request)
    if '"Bash"' not in sent and '"exec"' not in sent:  # a title, or the like
        return Turn("A task")
    if len(done) == TURNS:
        heard = sum(f"step-{number + 100}" in json.dumps(result) for number, result in enumerate(done))
        return Turn(f"Finished with {heard} results.", thinking="That was the last.")
    if len(done) == BROKEN and request.body["model"] == "cheap":
        return Turn(calls=(("no_such_tool", {}),))
    if '"Bash"' in sent:
        return Turn("Next.", (("Bash", {"command": f"echo step-{len(done) + 100}"}),), "One more.")
    script = f"text('step-' + (100 + {len(done)}))"
    is_custom = api_of(request) == "responses" and '"type": "custom"' in sent
    return Turn("Next.", (("exec", script if is_custom else {"input": script}),), "One more.")


def commands(given, url):
    provider = f'model_providers.k={{name="k",base_url="{url}",wire_api="responses"}}'
    if given.claude:
        yield "Claude Code", [given.claude, "-p", "Do the task."], {"ANTHROPIC_BASE_URL": url.removesuffix("/v1")}
    if given.codex:
        words = ["exec", "--skip-git-repo-check", "-c", 'model_provider="k"', "-c", provider, "Do the task."]
        yield "Codex", [given.codex, *words], {}


def run(given, apis, folder):
    stand_in, log, passed = StandIn(coder), folder / "decisions.jsonl", True
    with Upstream(stand_in, keep=False) as server:
        models = {name: {"url": server.url, "name": name, "api": api, "price": RATES} for name, api in apis.items()}
        routes = [{"name": name, "model": name} for name in models]
        (folder / "p.yaml").write_text(
            json.dumps({"models": models, "routes": routes, "operations": {"log": str(log)}})
        )
        with kenroute_serve(folder / "serve.log", ["--policy", folder / "p.yaml"]) as (url, _):
            for name, words, variables in commands(given, url):
                log.write_text("")
                env = {"PATH": os.environ["PATH"], "HOME": tempfile.mkdtemp(dir=folder), "ANTHROPIC_API_KEY": "unused"}
                done = subprocess.run(
                    words, env=env | variables, cwd=env["HOME"], input="", capture_output=True, text=True, timeout=300
                )
                served = [line.get("route") for line in read_jsonl(log)]
                is_right = f"Finished with {TURNS} results." in done.stdout and not done.returncode
                is_right &= served[-TURNS - 1 :] == [
                    "strong" if turn == BROKEN else "cheap" for turn in range(TURNS + 1)
                ]
                print(f"{name}, {apis}: {'finished' if is_right else 'FAILED'} in {len(served)} requests", flush=True)
                if not is_right:
                    print(served, stand_in.refusals, done.stdout[-500:], done.stderr[-1500:], sep="\n")
                passed &= is_right
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--claude")
    parser.add_argument("--codex")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given, passed = parser.parse_args(), True
    isolate()
    for cheap, strong in itertools.product(APIS, repeat=2):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            passed &= run(given, {"cheap": cheap, "strong": strong}, Path(folder))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
