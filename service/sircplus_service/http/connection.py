"""uvicorn's HTTP/1.1 connection, with bounds on what happens outside a request's handler."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024


class Connection(HttpToolsProtocol):
    """Adds four things to uvicorn's protocol. A request that arrives whole sets no timer.

    - A request's head has a deadline and a size limit.
    - So has, in time, the rest of a body whose request is already refused.
    - `Connection: close` waits for that rest. Closing on a client that is still sending resets
      the connection, and it would see a broken pipe in place of its 413.
    - An offer to upgrade (Java's client, `curl --http2`) is ignored; uvicorn drops the body.

    uvicorn has no setting or public hook for any of them. This is the only use of its internals,
    and the reason why its version is bounded.
    """

    def __init__(self, *arguments: Any, head_timeout: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._head_timeout = head_timeout
        self._timer: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = None  # None outside a head
        self._is_last = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(self._head_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._head_bytes is not None:
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers are over {MAX_HEAD_BYTES} bytes.")
                return
            self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._start_again_without_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        if self.cycle is None or self.cycle.response_complete:
            in_head = self._head_bytes is not None
            self._close_after(self._head_timeout if in_head else self.timeout_keep_alive)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_bytes = None
        self._stop_timer()
        super().on_headers_complete()
        self._is_last = not self.cycle.keep_alive
        self.cycle.keep_alive = True

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        if self._is_last:
            self.shutdown()  # at once if the answer has been sent, else after it

    def _start_again_without_upgrade(self, rest: bytes) -> None:
        method = self.parser.get_method()
        if method == b"CONNECT":
            self.send_400_response("This is not a proxy.")
            return
        lines = [b"%s %s HTTP/1.1" % (method, self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _close_after(self, seconds: float) -> None:
        """A running timer is left alone, so that a trickle of bytes does not put it off."""
        self._timer = self._timer or self.loop.call_later(seconds, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
