"""The server's endpoints. uvicorn and Ray Serve both run this app."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.routing import Route

from kenroute.serving.apis.chat import Chat, Decide
from kenroute.serving.apis.wire import MODEL, Json, encoded
from kenroute.serving.exchange import Endpoint
from kenroute.serving.failures import HttpError
from kenroute.serving.service import Service

_APIS = (Chat, Decide)
_ENDPOINTS = ", ".join([*(f"POST {api.path}" for api in _APIS), "GET /v1/models", "GET /health and GET /metrics"])


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = int(time.time())
    for api in _APIS:
        app.router.routes.append(Route(api.path, Endpoint(service, api), methods=["POST"]))

    def model_card(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": MODEL}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.authorize(request.headers)
        return JSONResponse({"object": "list", "data": [model_card(MODEL)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        service.authorize(request.headers)
        return JSONResponse(model_card(name))  # a request may name any model

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JSONResponse({"status": service.state}, 200 if service.state == "ready" else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        service.authorize(request.headers)
        text = service.metrics.text(service.router, service.queue_length)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HttpError)
    async def failed(_: Request, error: HttpError) -> Response:
        return Response(encoded(error.body()), error.status, error.headers(), "application/json")

    @app.exception_handler(HTTPException)
    async def no_such_endpoint(request: Request, error: HTTPException) -> Response:
        message = f"there is no {request.method} {request.url.path[:200]}; this server has {_ENDPOINTS}"
        response = await failed(request, HttpError(error.status_code, "unknown_url", message))
        response.headers.update(error.headers or {})
        return response

    return app
