"""A stand-in for a provider that bills what it does not show, and mixed traffic to put under a cap.

It thinks unseen, counts a PDF by its pages, and writes an answer to its end whether or not its client stays.
"""

import asyncio
import base64
import io
import json
import random
import re
import threading
from collections import Counter
from contextlib import aclosing

import pypdf

from benchmarks.support.upstream import Fail, Say, Upstream
from kenroute import KenrouteError, Router

PRICE = {"input_per_million": 3, "output_per_million": 15}
TOOL = {"type": "function", "function": {"name": "look", "description": "Look. " * 99, "parameters": {}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
STORED_FILE = {"type": "file", "file": {"file_id": "file-1"}}


def file_of(data):
    return {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{base64.b64encode(data).decode()}"}}


def pdf(pages):
    writer, data = pypdf.PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(612, 792)
    writer.write(data)
    return file_of(data.getvalue())


def asking(text, *media):
    return [{"role": "user", "content": [{"type": "text", "text": text}, *media]}]


def tokens_of(part):
    if part["type"] == "text":
        return len(re.findall(r"[!-~]{1,4}", part["text"])) + sum(byte > 127 for byte in part["text"].encode())
    if part["type"] == "image_url":
        return 6000
    if "file_id" in part["file"]:
        return 150_000
    data = base64.b64decode(part["file"]["file_data"].partition(",")[2])
    return max(3000 * data.count(b"/MediaBox"), len(data) // 4)


class Biller:
    """A step for an `Upstream`. A question may say how long to go on: "think 900", "say 200"."""

    def __init__(self, **say):
        self.bill, self._say, self._lock = 0.0, say, threading.Lock()

    def __call__(self, request):
        body, question = request.body, request.question
        parts = [{"type": "text", "text": question}] if isinstance(question, str) else question
        asked = dict(re.findall(r"(think|say) (\d+)", parts[0]["text"]))
        read = sum(map(tokens_of, parts)) + len(str(body.get("tools", ""))) // 3 + 7
        thought, said = int(asked.get("think", 0)), int(asked.get("say", 1))
        limit = body.get("max_tokens") or body.get("max_completion_tokens") or 128_000
        written = min(thought + said, limit)
        with self._lock:
            self.bill += (read * PRICE["input_per_million"] + written * PRICE["output_per_million"]) / 1e6
        finish = "length" if written < thought + said else "stop"
        return Say(
            **{"text": "word " * max(written - thought, 0), "finish": finish, "usage": (read, written)} | self._say
        )


def mixed(dice, files):
    """The messages, the settings, and how the caller behaves."""
    text = f"think {round(dice.lognormvariate(6.5, 1))}, say {dice.randint(3, 30)} "
    text += dice.choice(["", "", "Keep to the handbook. " * 100, "🜁ꙮ" * 200])
    media = dice.choices([[], [IMAGE], [dice.choice(files)], [STORED_FILE]], [88, 5, 6, 1])[0]
    settings = dice.choice([{}, {}, {"max_tokens": 4096}, {"max_tokens": 128_000}])
    settings |= dice.choice([{}, {}, {"tools": [TOOL]}])
    manner = dice.choices(["waits", "streams", "leaves", "leaves early"], [50, 30, 10, 10])[0]
    return asking(text, *media), settings, manner


async def send(router, messages, settings, manner):
    if manner == "waits":
        return await router.aask(messages, **settings)
    stream = router.stream(messages, **settings)
    try:
        async with asyncio.timeout(0.03 if manner == "leaves early" else None), aclosing(aiter(stream)) as texts:
            async for _ in texts:
                if manner != "streams":
                    break
    except TimeoutError:
        pass
    finally:
        stream.close()


async def bill_under(cap, folder, requests, seed, clients=32):
    """The provider's bill, and the count of each outcome."""
    dice, biller, outcomes = random.Random(seed), Biller(delay=0.02, gap=0.0005), Counter()
    files = [pdf(1), pdf(12), file_of(b"%PDF-1.4 " + dice.randbytes(100_000))]
    waiting = iter([mixed(dice, files) for _ in range(requests)])
    limits = {"max_cost_per_period": cap, "period": "month", "ledger": "spend.json"}

    async def client(router):
        for messages, settings, manner in waiting:
            try:
                await send(router, messages, settings, manner)
                outcomes[manner] += 1
            except KenrouteError as error:
                outcomes[type(error).__name__] += 1

    def flaky(request):
        return Fail(503, headers={"retry-after": "0"}) if dice.random() < 0.03 else biller(request)

    with Upstream(flaky, keep=False) as server:
        model = {"url": server.url, "name": "a-model", "price": PRICE, "context_tokens": 200_000}
        routes = [{"name": "a", "model": "a"}]
        policy = {"cost_unit": "usd", "models": {"a": model}, "routes": routes, "limits": limits}
        path = folder / "policy.yaml"
        path.write_text(json.dumps(policy))
        router = Router(path)
        await asyncio.gather(*(client(router) for _ in range(clients)))
    return biller.bill, outcomes
