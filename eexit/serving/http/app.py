"""The ASGI application: its routes, and their description in OpenAPI."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client.exposition import choose_encoder
from pydantic.json_schema import models_json_schema

from eexit import __version__
from eexit.errors import EexitError
from eexit.serving.http.formats import (
    Failure,
    InferenceRequest,
    PredictionsRequest,
    Query,
    Scored,
    TeiRequest,
)
from eexit.serving.http.service import Service, json_response, refusal
from eexit.serving.http.settings import ServerSettings, api_key
from eexit.serving.predictor import Predictor
from eexit.serving.rows import Prediction

LABELS = list[Scored] | list[list[Scored]]
ROUTES: dict[str, tuple[type[Query], Any, str]] = {
    "/predict": (TeiRequest, LABELS, "Labels, in the format of text-embeddings-inference"),
    "/": (InferenceRequest, LABELS, "Labels, in the Hugging Face inference format"),
    "/predictions": (PredictionsRequest, Prediction | list[Prediction], "Whole predictions"),
}
"""By its path, the request, the reply and the title of each route that predicts."""
FAILURES: dict[int | str, dict[str, Any]] = {
    status: {"model": Failure, "description": meaning}
    for status, meaning in {
        401: "The API key is missing or wrong.",
        408: "The body did not arrive in time.",
        413: "Too many bytes, rows or pixels.",
        422: "The request, or one of its rows, is malformed.",
        424: "Inference failed.",
        429: "The queue is full.",
    }.items()
}
SCHEMAS = "#/components/schemas/"
NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


def create_app(predictor: Predictor, settings: ServerSettings | None = None, **options: Any) -> FastAPI:
    """The server as an ASGI application, for a host of your own. That must run its lifespan.

    Args:
        predictor: What answers.
        settings: How it does.
        options: Changes to `settings`, such as `audit=0.01`.
    """
    service = Service(predictor, ServerSettings.of(settings).updated(**options), api_key())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.workers.start()
        yield
        await asyncio.to_thread(service.workers.close)

    async def refuse(_: Request, error: Any) -> Response:
        return refusal(error)

    app = FastAPIOffline(
        redoc_url=None, title="eexit", version=__version__, lifespan=lifespan, telemetry=NO_TELEMETRY
    )
    app.state.service = service
    app.add_exception_handler(EexitError, refuse)
    for path in ROUTES:
        add_predicting_route(app, service, path)
    add_watching_routes(app, service)
    describe_requests(app, service)
    return app


def add_predicting_route(app: FastAPI, service: Service, path: str) -> None:
    """The service reads the body itself, so that the limits come before any parsing."""
    form, reply, title = ROUTES[path]
    content: dict[str, Any] = {"application/json": {"schema": {"$ref": SCHEMAS + form.__name__}}}
    if service.kind == "image":
        content["image/*"] = {"schema": {"type": "string", "format": "binary"}}
    body = {"requestBody": {"required": True, "content": content}}

    @app.post(path, summary=title, response_model=reply, responses=FAILURES, openapi_extra=body)
    async def predict(request: Request) -> Response:
        return await service.respond(request, path, form)


def add_watching_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health", summary="Whether the server is answering", openapi_extra={"security": []})
    async def health() -> Response:
        service.workers.check_room(0)
        return json_response({"status": "ok"})

    @app.get("/info", summary="The certificate, the labels and the limits")
    async def info(request: Request) -> Response:
        service.authorise(request)
        return json_response(service.info())

    @app.get("/metrics", summary="Figures for Prometheus", response_class=Response)
    async def metrics(request: Request) -> Response:
        service.authorise(request)
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"Content-Type": content_type})


def describe_requests(app: FastAPI, service: Service) -> None:
    """Add what FastAPI cannot see to its OpenAPI document: the bodies and the key."""
    document = app.openapi()  # The application keeps this one.
    forms: Any = [(form, "validation") for form, _, _ in ROUTES.values()]
    _, described = models_json_schema(forms, ref_template=SCHEMAS + "{model}")
    document["components"]["schemas"] |= described["$defs"]
    if service.key is not None:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
