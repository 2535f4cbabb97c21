"""What every request gets: an id, the one error shape, a log line and its count."""

import logging
import re
import secrets
import time

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sircplus.errors import SircplusError
from sircplus_service.errors import RETRY_AFTER_SECONDS, OverloadedError, error_body
from sircplus_service.logs import REQUEST_LOGGER
from sircplus_service.metrics import Metrics

logger = logging.getLogger(REQUEST_LOGGER)

_SAFE_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    503: {"Retry-After": str(RETRY_AFTER_SECONDS)},
}


def error_response(scope: Scope, error: SircplusError) -> Response:
    state = scope["state"]
    state["log"]["code"] = error.code
    body = error_body(error, state["request_id"]).model_dump_json()
    return Response(body, error.status, _HEADERS_BY_STATUS.get(error.status), "application/json")


class RequestMiddleware:
    """Only prediction requests, which are the POSTs, are logged and counted: probes are noise."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), None
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _SAFE_REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        fields: dict[str, object] = {"request_id": request_id}
        scope.setdefault("state", {}).update(request_id=request_id, log=fields)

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
            await self._app(scope, receive, send_with_id)
        except SircplusError as error:
            await error_response(scope, error)(scope, receive, send_with_id)
        except Exception:
            logger.exception("A request failed unexpectedly", extra=fields)
            if status is None:
                unexpected = SircplusError("An unexpected error. The service's log has the cause.")
                await error_response(scope, unexpected)(scope, receive, send_with_id)

        if scope["method"] == "POST" and status is not None:
            route = getattr(scope.get("route"), "path", "(unknown)")
            self._metrics.finished(route, status)
            if "code" in fields:
                self._metrics.failed(str(fields["code"]))
            milliseconds = round(1000 * (time.perf_counter() - started), 1)
            # A line would be a third of the cost of shedding a request, and would flood the log.
            level = logging.DEBUG if fields.get("code") == OverloadedError.code else logging.INFO
            fields.update(route=route, status=status, ms=milliseconds)
            logger.log(level, "Request", extra=fields)
