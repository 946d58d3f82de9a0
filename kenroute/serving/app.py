"""The server's endpoints. uvicorn and Ray Serve both run this app."""

import time
from datetime import UTC, datetime
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from kenroute.serving.apis.chat import Chat, Decide
from kenroute.serving.apis.messages import Messages
from kenroute.serving.apis.responses import Responses
from kenroute.serving.apis.stored import Stored
from kenroute.serving.apis.wire import MODEL, Json, encoded
from kenroute.serving.exchange import Endpoint
from kenroute.serving.failures import HttpError
from kenroute.serving.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = int(time.time())
    endpoints = [
        Endpoint(service, Chat, Chat),
        Endpoint(service, Responses, partial(Responses, stored=Stored())),
        Endpoint(service, Messages, Messages),
        Endpoint(service, Decide, Decide),
    ]
    app.router.routes += [Route(endpoint.api.path, endpoint, methods=["POST"]) for endpoint in endpoints]
    posts = ", ".join(f"POST {endpoint.api.path}" for endpoint in endpoints)

    def model_card(name: str) -> Json:
        """OpenAI's fields, then Anthropic's."""
        card = {"id": name, "object": "model", "created": started, "owned_by": MODEL}
        date = datetime.fromtimestamp(started, UTC).isoformat()
        return card | {"type": "model", "display_name": name, "created_at": date, "lifecycle": "active"}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.authorize(request.headers)
        names = [MODEL, *(f"{MODEL}/{route.name}" for route in service.router.policy.answering)]
        return JSONResponse({"object": "list", "data": [model_card(name) for name in names], "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        service.authorize(request.headers)
        service.route_named(name)
        return JSONResponse(model_card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JSONResponse({"status": service.state}, 200 if service.state == "ready" else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        service.authorize(request.headers)
        text = service.metrics.text(service.router, service.queue_length)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HttpError)
    async def failed(request: Request, error: HttpError) -> Response:
        is_anthropic = "anthropic-version" in request.headers or request.url.path.startswith(Messages.path)
        body = (Messages if is_anthropic else Chat).error_body(error)
        return Response(encoded(body), error.status, error.headers(), "application/json")

    @app.exception_handler(HTTPException)
    async def no_such_endpoint(request: Request, error: HTTPException) -> Response:
        message = (
            f"there is no {request.method} {request.url.path[:200]}; "
            f"this server has {posts}, GET /v1/models, GET /health and GET /metrics"
        )
        response = await failed(request, HttpError(error.status_code, "unknown_url", message))
        response.headers.update(error.headers or {})
        return response

    return app


def with_shortcut(app: FastAPI) -> ASGIApp:
    """Queries go straight to their endpoint, which needs none of the framework's middleware."""
    routes = [route for route in app.routes if isinstance(route, Route)]
    endpoints = {route.path: route.endpoint for route in routes if isinstance(route.endpoint, Endpoint)}

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        handler = endpoints.get(scope["path"], app) if scope.get("method") == "POST" else app
        await handler(scope, receive, send)

    return dispatch
