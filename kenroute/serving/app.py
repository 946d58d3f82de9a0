"""The server's endpoints. uvicorn and Ray Serve both run this app."""

from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from kenroute.errors import Cancelled, KenrouteError
from kenroute.messages.bodies import decoded
from kenroute.messages.fields import Fields
from kenroute.records import Json
from kenroute.router.operations.requests import checked_feedback
from kenroute.serving.apis.chat import Chat, Decide
from kenroute.serving.apis.counting import CountMessages, CountResponses
from kenroute.serving.apis.messages import Messages
from kenroute.serving.apis.responses import Responses
from kenroute.serving.apis.wire import MODEL, Wire
from kenroute.serving.exchange import Endpoint, read_body
from kenroute.serving.failures import HttpError
from kenroute.serving.service import Service

_APIS: tuple[type[Wire], ...] = (Chat, Responses, Messages, Decide, CountMessages, CountResponses)
_FEEDBACK = "/v1/feedback"
_FEEDBACK_BYTES = 65_536


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = datetime.now(UTC).replace(microsecond=0)
    for api in _APIS:
        app.router.routes.append(Route(api.path, Endpoint(service, api), methods=["POST"]))
    posts = ", ".join(f"POST {path}" for path in (*(api.path for api in _APIS), _FEEDBACK))

    def model_card(name: str) -> Json:
        """OpenAI's fields, then Anthropic's."""
        card = {"id": name, "object": "model", "created": int(started.timestamp()), "owned_by": MODEL}
        return card | {"type": "model", "display_name": name, "created_at": started.isoformat(), "lifecycle": "active"}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.authorize(request.headers)
        cards = list(map(model_card, service.model_names()))
        return JSONResponse({"object": "list", "data": cards, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        service.authorize(request.headers)
        service.route_named(name)
        return JSONResponse(model_card(name))

    @app.post(_FEEDBACK)
    async def feedback(request: Request) -> Response:
        service.authorize(request.headers)
        try:
            body = Fields(decoded(await read_body(request, _FEEDBACK_BYTES, service.settings.upload_seconds))).given
            request_id, score = checked_feedback(body.get("id"), body.get("score"))
            service.router.feedback(request_id, score)
        except (KenrouteError, ClientDisconnect) as error:
            raise HttpError.of(error if isinstance(error, KenrouteError) else Cancelled(""), "") from None
        return JSONResponse({"object": "feedback", "id": request_id, "score": score})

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
        return JSONResponse(body, error.status, error.headers())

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


def with_shortcut(service: Service) -> ASGIApp:
    """Queries go straight to their endpoint, which needs none of the framework's middleware."""
    app = create_app(service)
    endpoints = {api.path: Endpoint(service, api) for api in _APIS}

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        handler = endpoints.get(scope["path"], app) if scope.get("method") == "POST" else app
        await handler(scope, receive, send)

    return dispatch
