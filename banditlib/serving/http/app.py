"""The routes of the service."""

import hmac
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from banditlib.core.errors import BanditError
from banditlib.serving.http.messages import ErrorBody, Health, RankAnswer, RankRequest, RewardRequest
from banditlib.serving.http.worker import RefusedError, ServiceWorker

MAX_BODY_BYTES = 2**22
_QUICK_BYTES = 2**13  # A larger request gets a thread, so that it holds up no other.
_LISTS_CANDIDATES = re.compile(rb'"candidates"\s*:\s*\[').search  # So does one for the whole catalogue.

_Body = TypeVar("_Body", bound=BaseModel)
_Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(worker: ServiceWorker, token: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with worker.running():
            yield

    app = FastAPI(title="banditlib", version=version("banditlib"), lifespan=lifespan, redoc_url=None)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        cause = f"{request.method} {request.url.path}: {error.detail}"
        return JSONResponse({"error": cause}, error.status_code, error.headers)

    def add_post(path: str, summary: str, body: type[_Body], act: Callable[[_Body], Any], answer: Any) -> None:
        """FastAPI's own reading of a body has no limit, and takes longer than ranking. It only describes the route."""
        endpoint = _endpoint(worker, token, path, body, act)
        described = {"required": True, "content": {"application/json": {"schema": body.model_json_schema()}}}
        app.router.routes.insert(0, Route(path, endpoint, methods=["POST"], include_in_schema=False))
        refusals: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorBody}, 503: {"model": ErrorBody}}
        extra = {"requestBody": described}
        app.post(path, summary=summary, response_model=answer, responses=refusals, openapi_extra=extra)(endpoint)

    add_post("/reward", "Record what a decision earned", RewardRequest, worker.reward, None)
    add_post("/rank", "Choose among candidates", RankRequest, worker.rank, RankAnswer)

    @app.get("/health", summary="The model that is served")
    async def health() -> Health:
        return worker.health()

    @app.get("/metrics", summary="For Prometheus", response_class=Response)
    def metrics(request: Request) -> Response:
        try:
            _check_token(request, token)
        except RefusedError as refusal:
            return _refused(refusal)
        worker.metrics.model_age.set(worker.health().model_age_seconds)
        return Response(worker.metrics.page(), media_type=CONTENT_TYPE_LATEST)

    return app


def _endpoint(
    worker: ServiceWorker, token: str | None, path: str, body: type[_Body], act: Callable[[_Body], Any]
) -> _Endpoint:
    seconds = worker.metrics.seconds.labels(path)

    def answer(content: bytes) -> bytes:
        try:
            return to_json(act(body.model_validate_json(content)), inf_nan_mode="null")
        except ValidationError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, _first_fault(error)) from None
        except BanditError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None

    async def endpoint(request: Request) -> Response:
        started = time.perf_counter()
        try:
            _check_token(request, token)
            content = await _limited_body(request)
            is_quick = len(content) <= _QUICK_BYTES and (body is not RankRequest or _LISTS_CANDIDATES(content))
            answered = answer(content) if is_quick else await run_in_threadpool(answer, content)
        except Exception as error:
            status = error.status if isinstance(error, RefusedError) else HTTPStatus.INTERNAL_SERVER_ERROR
            worker.metrics.errors.labels(path, status.value).inc()
            if isinstance(error, RefusedError):
                return _refused(error)
            raise
        seconds.observe(time.perf_counter() - started)
        return Response(answered, media_type="application/json")

    return endpoint


def _check_token(request: Request, token: str | None) -> None:
    if token is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
        raise RefusedError(HTTPStatus.UNAUTHORIZED, "send the service's token, as Authorization: Bearer TOKEN")


async def _limited_body(request: Request) -> bytes:
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_BODY_BYTES:
                raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body has over {MAX_BODY_BYTES:,} bytes")
    except ClientDisconnect:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "the client left before the end of its request") from None
    return bytes(content)


def _first_fault(error: ValidationError) -> str:
    fault = error.errors(include_url=False, include_input=False)[0]
    place = fault["loc"][0] if fault["loc"] else "the body"
    return f"{place!s:.60}: {fault['msg']}"


def _refused(refusal: RefusedError) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if refusal.status == HTTPStatus.UNAUTHORIZED else None
    return Response(to_json({"error": str(refusal)}), refusal.status, headers, "application/json")
