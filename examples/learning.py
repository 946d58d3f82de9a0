"""Watch `kenroute serve --learn` get cheaper, with no key. It takes a minute or two.

    python examples/learning.py [FOLDER]

A stand-in on this machine plays a provider with three made-up models, and a judge. Their odds are those of the example
log, so this shows how learning works, and says nothing of what real models save.
"""

import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from logs.make import KINDS, PRICES, SYSTEM

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "example-state")
idle = threading.Event()
idle.set()
direct = build_opener(ProxyHandler({}))
dice, asked = random.Random(0), {}  # by question: the right answer, and each model's


def new_question():
    kind = dice.choices(list(KINDS), [35, 25, 22, 18])[0]
    (question, right, wrong), hardness = kind(), dice.random()
    answers = [right if hardness < chance else dice.choice(wrong) for chance in KINDS[kind][0]]
    asked.setdefault(question, (str(right), dict(zip(PRICES, map(str, answers), strict=True))))
    return question


def reply(model, messages):
    if messages[0] == SYSTEM:
        return asked[messages[-1]["content"]][1][model]
    case = json.JSONDecoder().raw_decode(messages[-1]["content"])[0]  # the judge's
    right = asked[case["conversation"][-1]["content"]][0]
    return "A" if case["A"] == right else "B" if case["B"] == right else "tie"


class Provider(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        choice = {"message": {"content": reply(body["model"], body["messages"])}, "finish_reason": "stop"}
        usage = {
            "prompt_tokens": len(str(body["messages"])) // 4,
            "completion_tokens": 200 if SYSTEM in body["messages"] else 1,
        }
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice], "usage": usage}).encode())

    def log_message(self, *_):
        pass


def relay(notes):
    for note in notes:
        print(note, end="", flush=True)
        if note.startswith("tuning on"):
            idle.clear()
        else:
            idle.set()


def ask(url):
    idle.wait()  # traffic pauses for a tuning, as a slower stream would seem to
    time.sleep(0.01)
    body = {"model": "kenroute", "messages": [SYSTEM, {"role": "user", "content": new_question()}]}
    with direct.open(Request(f"{url}/chat/completions", json.dumps(body).encode())) as response:
        return json.load(response)


ThreadingHTTPServer.request_queue_size = 256
provider = ThreadingHTTPServer(("127.0.0.1", 0), Provider)
threading.Thread(target=provider.serve_forever, daemon=True).start()
kenroute = [sys.executable, "-m", "kenroute"]
with tempfile.TemporaryDirectory() as scratch:
    prices = Path(scratch, "prices.json")
    prices.write_text(
        json.dumps({m: {"input_per_million": i, "output_per_million": o} for m, (i, o) in PRICES.items()})
    )
    options = ["--baseline", "acme-large", "--model", "acme-mini", "--model", "acme-nano", "--judge", "acme-large"]
    options += ["--budget", "0.6", "--port", "0"]
    options += ["--learn", str(folder), "--url", f"http://127.0.0.1:{provider.server_port}/v1", "--prices", str(prices)]
    with subprocess.Popen([*kenroute, "serve", *options], stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="")
                if line.startswith("ready at "):
                    break
            else:
                sys.exit("the server did not start")
            threading.Thread(target=relay, args=(server.stderr,), daemon=True).start()
            for count in range(300, 1501, 300):
                cost = sum(ask(line.split()[-1])["usage"]["cost"] for _ in range(300))
                print(f"requests up to {count}: ${cost:.2f} for the answers", flush=True)
        finally:
            server.terminate()
subprocess.run([*kenroute, "report", folder], check=True)
