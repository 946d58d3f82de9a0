"""The least that a server on kenroute's libraries can do: pass the bytes on, and pass the reply back.

python -m benchmarks.support.relay URL --host HOST --port PORT
"""

import argparse
from functools import cache

import aiohttp
import uvicorn

session = cache(lambda: aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))


async def app(scope, receive, send):
    pieces = [await receive()]
    while pieces[-1].get("more_body"):
        pieces.append(await receive())
    body = b"".join(piece["body"] for piece in pieces)
    async with session().post(f"{given.url}/chat/completions", data=body) as reply:
        await send({"type": "http.response.start", "status": reply.status})
        async for data in reply.content.iter_any():
            await send({"type": "http.response.body", "body": data, "more_body": True})
    await send({"type": "http.response.body"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    given = parser.parse_args()
    uvicorn.run(app, host=given.host, port=given.port, lifespan="off", access_log=False, ws="none")
