"""What every request gets: an id, a bound on its body, a log line and its count."""

import asyncio
import logging
import math
import re
import secrets
import time

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sircplus.errors import SircplusError
from sircplus_service.errors import OverloadedError
from sircplus_service.http.error_responses import error_response
from sircplus_service.observability.metrics import Metrics

logger = logging.getLogger("sircplus_service.requests")

_SAFE_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
# For a body that FastAPI reads. Its own `max_body_size` would answer in plain text.
_ORDINARY_BODY_BYTES = 64 * 1024


class RequestMiddleware:
    """ASGI middleware around the routes. It logs and counts only POSTs, since probes are noise."""

    def __init__(self, app: ASGIApp, metrics: Metrics, timeout: float) -> None:
        self._app = app
        self._timeout = timeout
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if (root := scope.get("root_path")) and not f"{scope['path']}/".startswith(f"{root}/"):
            scope["path"] = root + scope["path"]  # a proxy took it off, and ASGI wants it there
        request, started, status = Request(scope), time.perf_counter(), None
        given = request.headers.get("x-request-id", "")
        request_id = given if _SAFE_REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        fields: dict[str, object] = {"request_id": request_id}
        state = scope.setdefault("state", {})
        state.update(request_id=request_id, log=fields, body_allowance=_ORDINARY_BODY_BYTES)

        deadline: float | None = started + self._timeout

        async def receive_bounded() -> Message:
            nonlocal deadline
            if deadline is None or state["body_allowance"] == math.inf:  # the route bounds it
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), deadline - time.perf_counter())
            except TimeoutError:
                raise HTTPException(408, "The upload took longer than request-timeout") from None
            if not message.get("more_body"):
                deadline = None
            state["body_allowance"] -= len(message.get("body", b""))
            if state["body_allowance"] < 0:
                raise HTTPException(413, f"The body is over {_ORDINARY_BODY_BYTES:,} bytes")
            return message

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] += [
                    (b"x-request-id", request_id.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            await self._app(scope, receive_bounded, send_with_id)
        except Exception:
            logger.exception("A request failed unexpectedly", extra=fields)
            if status is None:
                unexpected = SircplusError("An unexpected error. The service's log has the cause.")
                response = await error_response(request, unexpected)
                await response(scope, receive, send_with_id)

        if scope["method"] == "POST" and status is not None:
            route = getattr(scope.get("route"), "path", "(unknown)")
            self._metrics.requests.labels(route, status).inc()
            if "code" in fields:
                self._metrics.errors.labels(fields["code"]).inc()
            milliseconds = round(1000 * (time.perf_counter() - started), 1)
            # A line would be a third of the cost of shedding a request, and would flood the log.
            level = logging.DEBUG if fields.get("code") == OverloadedError.code else logging.INFO
            fields.update(route=route, status=status, ms=milliseconds)
            logger.log(level, "Request", extra=fields)
