"""The routes of the service."""

import base64
import hmac
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response, Security
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from banditlib.core.errors import BanditError
from banditlib.serving.http.messages import (
    ErrorBody,
    Health,
    RankAnswer,
    RankRequest,
    RewardRequest,
    SlateAnswer,
    SlateRequest,
)
from banditlib.serving.http.reports import MEDIA_TYPES, Format, Reports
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

    app = FastAPIOffline(title="banditlib", version=version("banditlib"), lifespan=lifespan, redoc_url=None)
    reports = Reports(worker.settings.run, worker.settings.shared)
    guarded = [Security(HTTPBearer(auto_error=False))] if token else []  # It only describes what `_check_token` does.
    refusals: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorBody}, 503: {"model": ErrorBody}}

    @app.exception_handler(RefusedError)
    async def refused(request: Request, refusal: RefusedError) -> Response:
        return _refused(refusal, "Basic" if request.url.path == "/report" else "Bearer")

    @app.exception_handler(RequestValidationError)
    async def bad_query(request: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        return _refused(RefusedError(HTTPStatus.BAD_REQUEST, f"{fault['loc'][-1]}: {fault['msg']}"))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        cause = f"{request.method} {request.url.path}: {error.detail}"
        return JSONResponse({"error": cause}, error.status_code, error.headers)

    posts: dict[str, _Endpoint] = {}
    app.add_middleware(_Shortcut, posts)

    def add_post(path: str, summary: str, body: type[_Body], act: Callable[[_Body], Any], answer: Any) -> None:
        """FastAPI's own reading of a body has no limit, and takes longer than ranking. It only describes the route."""
        endpoint = posts[path] = _endpoint(worker, token, path, body, act)
        described = {"required": True, "content": {"application/json": {"schema": body.model_json_schema()}}}
        about = {"summary": summary, "response_model": answer, "openapi_extra": {"requestBody": described}}
        app.post(path, responses=refusals, dependencies=guarded, **about)(endpoint)

    add_post("/reward", "Record what a decision earned", RewardRequest, worker.reward, None)
    add_post("/slate", "Fill the slots of a page", SlateRequest, worker.slate, SlateAnswer)
    add_post("/rank", "Choose among candidates", RankRequest, worker.rank, RankAnswer)

    @app.get(
        "/health",
        summary="The model that is served",
        responses={503: {"model": Health}},
        response_model_exclude_none=True,
    )
    def health(response: Response) -> Health:
        found = worker.health()
        if not found.is_recording:
            response.status_code = HTTPStatus.SERVICE_UNAVAILABLE
        return found

    @app.get("/report", summary="The run's report", response_class=Response, responses=refusals, dependencies=guarded)
    async def report(request: Request, format: Format = "html") -> Response:
        _check_token(request, token, takes_password=True)
        return Response(await reports.get(format), media_type=MEDIA_TYPES[format])

    @app.get("/metrics", summary="For Prometheus", response_class=Response, responses=refusals, dependencies=guarded)
    def metrics(request: Request) -> Response:
        _check_token(request, token)
        worker.metrics.model_age.set(worker.health().model_age_seconds)
        return Response(worker.metrics.page(), media_type=CONTENT_TYPE_LATEST)

    return app


class _Shortcut:
    """Takes a POST straight to its endpoint, since FastAPI's routing is a large part of a request's time."""

    def __init__(self, app: ASGIApp, posts: dict[str, _Endpoint]) -> None:
        self._app = app
        self._posts = posts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and (endpoint := self._posts.get(scope["path"])):
            response = await endpoint(Request(scope, receive))
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, send)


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
            is_quick = len(content) <= _QUICK_BYTES and (body is RewardRequest or _LISTS_CANDIDATES(content))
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


def _check_token(request: Request, token: str | None, takes_password: bool = False) -> None:
    """A browser can send the token as a password. It would do so from any site, so no POST `takes_password`."""
    if token is None:
        return
    scheme, _, text = request.headers.get("authorization", "").partition(" ")
    given = text.strip().encode() if scheme.lower() == "bearer" else b""
    if takes_password and scheme.lower() == "basic":
        with suppress(ValueError):
            given = base64.b64decode(text).partition(b":")[2]
    if not hmac.compare_digest(given, token.encode()):
        raise RefusedError(HTTPStatus.UNAUTHORIZED, "send the service's token, as Authorization: Bearer TOKEN")


async def _limited_body(request: Request) -> bytes:
    content = bytearray()
    while (message := await request.receive())["type"] == "http.request":
        content += message.get("body", b"")
        if len(content) > MAX_BODY_BYTES:
            raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body has over {MAX_BODY_BYTES:,} bytes")
        if not message.get("more_body"):
            return bytes(content)
    raise RefusedError(HTTPStatus.BAD_REQUEST, "the client left before the end of its request")


def _first_fault(error: ValidationError) -> str:
    fault = error.errors(include_url=False, include_input=False)[0]
    place = fault["loc"][0] if fault["loc"] else "the body"
    return f"{place!s:.60}: {fault['msg']}"


def _refused(refusal: RefusedError, scheme: str = "Bearer") -> Response:
    headers = {"WWW-Authenticate": f'{scheme} realm="banditlib"'} if refusal.status == HTTPStatus.UNAUTHORIZED else None
    return Response(to_json({"error": str(refusal)}), refusal.status, headers, "application/json")
