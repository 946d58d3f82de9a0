"""Real servers on loopback: on a thread of this process, or as the command itself."""

import json
import os
import re
import threading
import time
from contextlib import closing, contextmanager

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.support.servers import kenroute_serve
from benchmarks.support.upstream import DONE, Raw, Say, event
from kenroute import Router
from kenroute.serving.metrics import Metrics
from kenroute.serving.server import Server, listen
from kenroute.serving.service import Service
from kenroute.serving.settings import ServerSettings

ASK = {"model": "anything", "messages": [{"role": "user", "content": "Who wrote Dracula?"}]}
UNSURE = Say("A wrong draft", logprob=-3)
QUICK = {"retries": 0, "cooldown_seconds": 0}
DETAILED_USAGE = {"prompt_tokens": 100, "completion_tokens": 40, "total_tokens": 140} | {
    "prompt_tokens_details": {"cached_tokens": 60},
    "completion_tokens_details": {"reasoning_tokens": 30},
}


def saying(message, finish="stop", logprobs=None):
    """A tier's step that sends exactly this message, whole or as one chunk."""

    def step(request):
        if request.body.get("stream"):
            return Raw([event(message, logprobs=logprobs), event(finish=finish), event(usage=DETAILED_USAGE), DONE])
        choice = {"index": 0, "message": message, "finish_reason": finish, "logprobs": logprobs}
        return Raw([json.dumps({"choices": [choice], "usage": DETAILED_USAGE}).encode()], "application/json")

    return step


def named_events(response):
    """Each event's data, which must repeat its name."""
    pairs = re.findall(r"^event: (.+)\ndata: (.+)\n\n", response.text, re.MULTILINE)
    events = [json.loads(data) for _, data in pairs]
    assert [name for name, _ in pairs] == [event["type"] for event in events]
    return events


def until(condition, seconds=30):
    limit = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < limit, "the condition never held"
        time.sleep(seconds / 1500)
    return value


class Client:
    def __init__(self, url, key=None):
        self.url, self.port = url, httpx.URL(url).port
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url.removesuffix("/v1"), headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=url, api_key=key or "unused", max_retries=0, timeout=120)
        self.anthropic = anthropic.Anthropic(
            base_url=url.removesuffix("/v1"), api_key=key or "unused", max_retries=0, timeout=120
        )

    def chat(self, **fields):
        return self.openai.chat.completions.create(**(ASK | fields))

    def post(self, **fields):
        return self.http.post("/v1/chat/completions", json=ASK | fields)

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())

    def close(self):
        self.http.close()
        self.openai.close()
        self.anthropic.close()


@contextmanager
def serving(policy, *, key=None, ready=True, docs=None, state=None, **settings):
    service = Service(Router(policy, docs=docs).policy, ServerSettings(**settings), Metrics(), state)
    server = Server(service, listen("127.0.0.1", 0), lambda text: None)
    thread = threading.Thread(target=server.run_until_stopped, daemon=True)
    thread.start()
    client = Client(server.url, key)
    client.server = server
    try:
        until(lambda: server.started and (service.state == "ready" or not ready), 60)
        yield client
    finally:
        client.close()
        server.stop()
        server.stop()
        thread.join(30)
        assert not thread.is_alive()


@contextmanager
def command(folder, *arguments, env=None, seconds=120):
    """`kenroute serve`, once it says that it is ready. The client has `process` and `log`."""
    log = folder / "serve.log"
    with kenroute_serve(log, arguments, os.environ | (env or {}), seconds) as (url, process):
        client = Client(url, (env or {}).get("KENROUTE_API_KEY"))
        client.process, client.log = process, log
        with closing(client):
            yield client
