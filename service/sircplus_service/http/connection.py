"""uvicorn's HTTP/1.1 connection, with bounds on what happens outside a request's handler."""

import asyncio
from collections import OrderedDict
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024
# Parsed, each header and each request sent ahead takes far more memory than its bytes.
_MAX_HEADERS, _MAX_PIPELINED = 200, 32


class OpenConnections:
    """A worker's connections. Past `capacity`, a new one replaces the one silent longest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_silence: OrderedDict[Connection, None] = OrderedDict()

    def add(self, connection: "Connection") -> None:
        self._by_silence[connection] = None
        if len(self._by_silence) > self._capacity:
            oldest = next(each for each in self._by_silence if not each.awaits_answer)
            self.remove(oldest)
            oldest.transport.abort()

    def heard_from(self, connection: "Connection") -> None:
        if connection in self._by_silence:
            self._by_silence.move_to_end(connection)

    def remove(self, connection: "Connection") -> None:
        self._by_silence.pop(connection, None)


class Connection(HttpToolsProtocol):
    """Adds five things to uvicorn's protocol. A request that arrives whole sets no timer.

    - Idle connections cannot use up the process's files.
    - A request's head has a deadline and a size limit.
    - So has, in time, the rest of a body whose request is already refused.
    - `Connection: close` waits for that rest. Closing on a client that is still sending resets
      the connection, and it would see a broken pipe in place of its 413.
    - An offer to upgrade (Java's client, `curl --http2`) is ignored; uvicorn drops the body.

    uvicorn has no setting or public hook for any of them. This is the only use of its internals,
    and the reason why its version is bounded.
    """

    def __init__(
        self, *arguments: Any, head_timeout: float, others: OpenConnections, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._head_timeout = head_timeout
        self._others = others
        self._timer: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = None  # None outside a head
        self._is_last = False

    @property
    def awaits_answer(self) -> bool:
        """Whether it is our turn: a whole request has come, and the client takes what we send."""
        whole = self.cycle and not self.cycle.more_body and not self.cycle.response_complete
        return bool(whole) and not self.flow.write_paused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(self._head_timeout)
        self._others.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._others.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._others.heard_from(self)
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
            if len(data) > MAX_HEAD_BYTES:  # else a refused body is read by megabytes in one turn
                self.flow.pause_reading()
                self.loop.call_soon(self._read_on)

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise ValueError("too many requests ahead of their answers")
        super().on_message_begin()
        self._head_bytes = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= _MAX_HEADERS:
            raise ValueError("too many headers")  # the parser makes a 400 of it
        super().on_header(name, value)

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

    def _read_on(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _close_after(self, seconds: float) -> None:
        """Start the timer unless it is running, so that a trickle of bytes cannot put it off."""
        self._timer = self._timer or self.loop.call_later(seconds, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
