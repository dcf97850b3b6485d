"""One request from its first byte to its reply: the key, the limits, the queue and the answer."""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from eexit import __version__
from eexit.conformal.exchangeability import DriftMonitor
from eexit.errors import EexitError
from eexit.inputs import probe_inputs
from eexit.serving.http.formats import Query
from eexit.serving.http.images import read_images
from eexit.serving.http.metrics import ServerMetrics
from eexit.serving.http.settings import BODIES_HELD, Refusal, ServerSettings, overloaded
from eexit.serving.http.worker import Job, Workers, backend_failure
from eexit.serving.predictor import Predictor
from eexit.serving.rows import Prediction, as_input
from eexit.serving.scheduler import Scheduler

logger = logging.getLogger("eexit")

CLIENT_GONE = 499
"""Only the metrics see this status, which is nginx's."""
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
BUDGET_HEADER = "X-Eexit-Budget"


class Service:
    """Answers requests from one predictor. Its coroutines all run in one event loop."""

    def __init__(self, predictor: Predictor, settings: ServerSettings, key: str | None) -> None:
        check_servable(predictor, settings)
        self.predictor = predictor
        self.settings = settings
        self.key = key
        self.kind = predictor.engine.kind
        self.body_limit = settings.body_limit(self.kind)
        self.held_bytes = 0
        self.budget = predictor.budget if settings.budget is None else settings.budget
        self.groups = set(predictor.groups or ())
        self.other_group = max(self.groups, key=len, default="") + " (another group)"
        self.monitor = self.new_monitor()
        self.audit = predictor.audit(settings.audit) if settings.audit else None
        self.workers = Workers(self.new_scheduler, settings, self.audit)
        self.metrics = ServerMetrics(self)
        self.warm_up()

    def new_monitor(self) -> DriftMonitor | None:
        try:
            return self.predictor.monitor() if self.settings.monitor else None
        except EexitError as error:
            logger.warning("Drift is not monitored. %s", error)
            return None

    def new_scheduler(self, budget: int | None) -> Scheduler:
        return self.predictor.scheduler(
            batch_size=self.settings.batch_size, monitor=self.monitor, top_k=None, budget=budget
        )

    def warm_up(self) -> None:
        """Do what is done on first use, so that no request waits for it."""
        inputs, truncated = probe_inputs(self.kind), self.predictor.truncated
        groups = [min(self.groups)] * len(inputs) if self.groups else None
        monitor = self.monitor and self.predictor.monitor()
        first, _ = self.predictor(inputs, groups=groups, monitor=monitor, budget=self.budget)
        self.predictor.truncated = truncated
        if first.answered is None:
            logger.warning(
                "This export cannot tell a set that was empty from one of one label, so both count as "
                "answered. Export the run again."
            )

    def authorise(self, request: Request) -> None:
        if self.key is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        same = hmac.compare_digest(given.strip().encode("latin-1"), self.key.encode(errors="surrogateescape"))
        if not (same and scheme.lower() == "bearer"):
            raise Refusal(401, "Send the API key in the header `Authorization: Bearer KEY`.")

    async def respond(self, request: Request, route: str, form: type[Query]) -> Response:
        started = time.perf_counter()
        try:
            self.authorise(request)
            self.workers.check_room(1)
            response = await self.with_body(request, lambda body: self.answer(request, form, body))
        except ClientDisconnect:
            response = Response(status_code=CLIENT_GONE)
        except EexitError as error:
            response = refusal(error)
        except Exception as error:
            response = refusal(backend_failure(error))
        self.metrics.seconds.labels(route, response.status_code).observe(time.perf_counter() - started)
        return response

    async def with_body(self, request: Request, use: Callable[[bytes], Awaitable[Response]]) -> Response:
        """Read the body within the limits. Its bytes count as held until `use` returns."""
        self.check_body_size(int(request.headers.get("content-length", 0)))
        body, size = bytearray(), 0
        try:
            async with asyncio.timeout(self.settings.read_timeout):
                async for chunk in request.stream():
                    size += len(chunk)
                    self.held_bytes += len(chunk)
                    self.check_body_size(size)
                    body += chunk
            whole = bytes(body)
            body.clear()
            return await use(whole)
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {self.settings.read_timeout:g} s.") from None
        finally:
            self.held_bytes -= size

    def check_body_size(self, size: int) -> None:
        if size > self.body_limit:
            raise Refusal(413, f"The body has more than {self.body_limit:,} bytes, which is the limit.")
        if self.held_bytes > BODIES_HELD * self.body_limit:
            raise overloaded(f"it holds at most {BODIES_HELD * self.body_limit:,} bytes of requests")

    async def answer(self, request: Request, form: type[Query], body: bytes) -> Response:
        query = form.parse(body, self.kind, self.settings.most_rows)
        query.check(self.predictor)
        inputs, pixels = await self.inputs_of(query)
        groups, budget = self.groups_of(query, len(inputs)), self.budget_for(query)
        predictions = await self.predictions(request, inputs, groups, budget, pixels)
        self.metrics.count(predictions)
        if budget != self.budget and query.asked_budget() is None:
            self.metrics.raised.inc(len(predictions))
        content = query.reply(predictions, self.kind, self.settings.unanswered_label)
        return json_response(content, headers=None if budget is None else {BUDGET_HEADER: str(budget)})

    async def inputs_of(self, query: Query) -> tuple[Sequence[Any], int]:
        """The request's checked rows, and their pixels."""
        rows, engine = query.rows(self.kind), self.predictor.engine
        if self.kind == "image":
            return await asyncio.to_thread(read_images, rows, self.settings.max_pixels)
        texts = [as_input(value, self.kind, place) for place, value in enumerate(rows)]
        reason = query.refuses_cutting(self.predictor)
        if reason and await asyncio.to_thread(lambda: engine.count_truncated(engine.tokenised(texts))):
            raise Refusal(413, f"A text has more than the model's {engine.max_length} tokens, and {reason}.")
        return texts, 0

    def groups_of(self, query: Query, n_rows: int) -> Sequence[str | None]:
        """All unknown groups get one name, so that none is logged or kept."""
        given = query.row_groups()
        if given is not None and len(given) != n_rows:
            raise EexitError("`groups` must have one entry for each input.")
        if not self.groups:
            return [None] * n_rows
        if given is None:
            raise EexitError("This model is calibrated by group. Send `groups` to POST /predictions.")
        return [name if name in self.groups else self.other_group for name in given]

    def budget_for(self, query: Query) -> int | None:
        if (asked := query.asked_budget()) is not None:
            self.predictor.policy({"budget": asked})
            return asked
        crowded = 2 * self.workers.rows > self.settings.max_queue
        return self.settings.overload_budget if crowded and self.settings.overload_budget else self.budget

    async def predictions(
        self, request: Request, inputs: Sequence[Any], groups: Sequence[Any], budget: int | None, pixels: int
    ) -> list[Prediction]:
        """Wait for the worker. A client that hangs up loses its place in the queue."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def on_done() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        job = Job(inputs, groups, budget, pixels, on_done)
        self.workers.submit(job)
        hanging_up = asyncio.ensure_future(request.receive())  # After the body, nothing else can come.
        hanging_up.add_done_callback(lambda _: ended.set())
        try:
            await ended.wait()
        finally:
            hanging_up.cancel()
            if not job.done:
                self.workers.withdraw(job)
        if not job.done:
            raise ClientDisconnect
        return job.predictions()

    def info(self) -> dict[str, Any]:
        """The certificate and the limits. The keys up to `version` are text-embeddings-inference's."""
        predictor, settings, certificate = self.predictor, self.settings, self.predictor.certificate
        names = dict(enumerate(predictor.labels))
        labels = {"id2label": names, "label2id": {name: number for number, name in names.items()}}
        return {
            "model_id": predictor.name,
            "model_sha": certificate.fingerprints["certificate"],
            "model_dtype": certificate.precision,
            "model_type": {"classifier": labels},
            "max_concurrent_requests": settings.max_queue,
            "max_input_length": predictor.engine.max_length or 0,
            "max_batch_tokens": settings.batch_size * (predictor.engine.max_length or 1),
            "max_client_batch_size": settings.most_rows,
            "auto_truncate": True,
            "tokenization_workers": 1,
            "version": __version__,
            "input_kind": self.kind,
            "settings": vars(settings) | {"budget": self.budget, "max_body_bytes": self.body_limit},
            "certificate": certificate.model_dump(),
        }


def check_servable(predictor: Predictor, settings: ServerSettings) -> None:
    certificate = predictor.certificate
    if certificate.kind == "language_model":
        raise EexitError(f"{predictor.folder} holds a language model. The server is for classifiers.")
    if settings.unanswered_label in predictor.labels:
        raise EexitError(
            f"{settings.unanswered_label!r} is one of the model's labels. Name another with "
            "--unanswered_label."
        )
    predictor.policy({"budget": settings.budget})
    if settings.overload_budget is None:
        return
    if certificate.method != "pathwise":
        raise EexitError(
            f"--overload_budget is only for the method pathwise, whose promise holds under any budget. This "
            f"run's is {certificate.method}."
        )
    predictor.policy({"budget": settings.overload_budget})
    if settings.overload_budget <= (usual := settings.budget or predictor.budget or 1):
        raise EexitError(f"--overload_budget must be above the usual budget, which is {usual}.")


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(pydantic_core.to_json(content, inf_nan_mode="null"), status, headers, "application/json")


def refusal(error: EexitError) -> Response:
    status, error_type = (
        (error.status, error.error_type) if isinstance(error, Refusal) else (422, "Validation")
    )
    return json_response({"error": str(error), "error_type": error_type}, status, ERROR_HEADERS.get(status))
