"""Servers in processes of their own, on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil


@contextmanager
def running(words, log, is_ready, env=None, seconds=600):
    """Gives the command's process once `is_ready()`, and kills it afterwards."""
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, words)), stdout=file, stderr=file, env=env)
    try:
        limit = time.monotonic() + seconds
        while not is_ready():
            if process.poll() is not None or time.monotonic() > limit:
                raise RuntimeError(f"the server did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield process
    finally:
        process.kill()
        process.wait()


def answers(client, url):
    try:
        return client.get(url).is_success
    except httpx.TransportError:
        return False


@contextmanager
def kenroute_serve(log, arguments, env=None, seconds=600):
    """Gives the server's URL, on a free port, and its process."""

    def announced():
        return re.search(r"^ready at (\S+)", log.read_text(), re.MULTILINE)

    words = [sys.executable, "-m", "kenroute", "serve", "--port", "0", *arguments]
    with running(words, log, announced, env, seconds) as process:
        yield announced()[1], process


@contextmanager
def served(policy):
    """Gives a client of `kenroute serve` under this policy, and the server's process."""
    env = {name: value for name, value in os.environ.items() if name != "KENROUTE_API_KEY"}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.yaml")
        path.write_text(json.dumps(policy))
        with (
            kenroute_serve(Path(folder, "serve.log"), ["--policy", path], env) as (url, process),
            httpx.Client(base_url=url, limits=limits, trust_env=False) as client,
        ):
            yield client, psutil.Process(process.pid)


@contextmanager
def redis_server(folder, port, *options):
    """Gives its URL on loopback. It stores nothing."""
    program, log = shutil.which("redis-server") or "valkey-server", folder / "redis.log"
    words = [program, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder, *options]
    with running(words, log, lambda: "Ready to accept" in log.read_text()):
        yield f"redis://127.0.0.1:{port}"


def isolate():
    """Starts the script again in a network namespace that has only loopback."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        if "--inside" in sys.argv:
            sys.exit("the network namespace has an interface other than loopback")
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", sys.executable, *sys.orig_argv[1:], "--inside"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
