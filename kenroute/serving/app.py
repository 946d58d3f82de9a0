"""The routes of the OpenAI-compatible server. uvicorn and Ray Serve both run this app."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.routing import Route

from kenroute.serving.apis.chat import MODEL, model_card
from kenroute.serving.exchange import QueryEndpoint
from kenroute.serving.failures import Refusal
from kenroute.serving.service import Service

_ROUTES = "POST /v1/chat/completions, POST /v1/decide, GET /v1/models, GET /health and GET /metrics"


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = int(time.time())
    for path, decide_only in (("/v1/chat/completions", False), ("/v1/decide", True)):
        app.router.routes.append(Route(path, QueryEndpoint(service, decide_only=decide_only), methods=["POST"]))

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.authorize(request.headers)
        return JSONResponse({"object": "list", "data": [model_card(MODEL, started)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        service.authorize(request.headers)
        return JSONResponse(model_card(name, started))  # a request may name any model

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JSONResponse({"status": service.state}, 200 if service.state == "ready" else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        service.authorize(request.headers)
        text = service.metrics.text(service.queue_length, service.operator.drift)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(Refusal)
    async def refused(_: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"there is no {request.method} {request.url.path[:200]}; this server has {_ROUTES}"
        response = Refusal(error.status_code, "unknown_url", message).response()
        response.headers.update(error.headers or {})
        return response

    return app
