"""A lean HTTP/1.1 load generator for loopback. It shares the cores with the server that it
measures, so requests are built beforehand and answers are not parsed beyond their framing."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import httptools
import uvloop

HOST = "127.0.0.1"
NO_ANSWER = 0  # the status of a request whose connection failed or closed first


class Reply(NamedTuple):
    request: int  # its place in the list of requests
    sent_at: float  # by time.perf_counter
    latency: float  # seconds
    status: int
    body: bytes


def build_request(
    path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
) -> bytes:
    """A POST, or without a body a GET, as it goes on the wire."""
    fields = {"Host": HOST, **({} if body is None else {"Content-Length": len(body)})}
    lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in {**fields, **(headers or {})}.items()]
    return "\r\n".join([*lines, "", ""]).encode() + (body or b"")


def closed_loop(
    port: int, requests: Sequence[bytes], clients: int, seconds: float | None = None
) -> list[Reply]:
    """Each client sends its next request when the last is answered, on a connection kept alive.

    The requests are sent once each, or over and over for `seconds`.
    """

    async def run() -> list[Reply]:
        client, deadline = Client(port, requests), time.perf_counter() + (seconds or 0)
        order: Iterator[int] = iter(range(len(requests)))
        if seconds is not None:
            order = itertools.takewhile(
                lambda _: time.perf_counter() < deadline, itertools.cycle(order)
            )

        def send_next() -> None:
            if (index := next(order, None)) is not None:
                client.send(index, then=send_next)

        for _ in range(clients):
            send_next()
        return await client.finish()

    return uvloop.run(run())


def per_second(replies: Sequence[Reply]) -> float:
    """Answers with status 200 a second, from the first request to the last answer."""
    span = max(r.sent_at + r.latency for r in replies) - min(r.sent_at for r in replies)
    return sum(reply.status == 200 for reply in replies) / span


class Client:
    """Sends each request at once: on an idle connection, or else on a new one."""

    def __init__(self, port: int, requests: Sequence[bytes], *, keep_alive: bool = True) -> None:
        self.replies: list[Reply] = []
        self.waiting = 0
        self._port = port
        self._requests = requests
        self._keep_alive = keep_alive
        self._idle: list[_Connection] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, index: int, then: Callable[[], None] | None = None) -> None:
        sent_at = time.perf_counter()
        self.waiting += 1

        def record(connection: "_Connection | None", status: int, body: bytes) -> None:
            self.replies.append(Reply(index, sent_at, time.perf_counter() - sent_at, status, body))
            self.waiting -= 1
            if connection and self._keep_alive:
                self._idle.append(connection)
            elif connection:
                connection.transport.close()
            if then:
                then()

        self._on_connection(
            lambda connection: connection.send(self._requests[index], record),
            failed=lambda: record(None, NO_ANSWER, b""),
        )

    def abandon(self, index: int) -> None:
        """Send a whole request and hang up. It leaves no reply."""

        def send_and_leave(connection: "_Connection") -> None:
            connection.transport.write(self._requests[index])
            connection.transport.close()

        self._on_connection(send_and_leave, failed=lambda: None)

    async def finish(self, patience: float = 120) -> list[Reply]:
        """Wait until all is answered, or nothing has been for `patience` seconds."""
        seen, since = -1, 0.0
        while self.waiting or self._tasks:
            if len(self.replies) > seen:
                seen, since = len(self.replies), time.perf_counter()
            elif time.perf_counter() - since > patience:
                break
            await asyncio.sleep(0.05)
        for connection in self._idle:
            connection.transport.close()
        return self.replies

    def _on_connection(
        self, use: Callable[["_Connection"], None], failed: Callable[[], None]
    ) -> None:
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                use(connection)
                return

        async def connect() -> None:
            loop = asyncio.get_running_loop()
            try:
                _, connection = await loop.create_connection(_Connection, HOST, self._port)
            except OSError:
                failed()
            else:
                use(connection)

        task = asyncio.create_task(connect())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


# Called with the connection if it can be used again, the status and the body.
_OnReply = Callable[["_Connection | None", int, bytes], None]


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._on_reply: _OnReply | None = None
        self._body = b""

    def send(self, request: bytes, on_reply: _OnReply) -> None:
        self._on_reply, self._body = on_reply, b""
        if self.transport.is_closing():
            self.connection_lost(None)
        else:
            self.transport.write(request)

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if not (reusable := self._parser.should_keep_alive()):
            self.transport.close()
        self._reply(self if reusable else None, self._parser.get_status_code())

    def connection_lost(self, exc: Exception | None) -> None:
        self._reply(None, NO_ANSWER)

    def _reply(self, connection: "_Connection | None", status: int) -> None:
        on_reply, self._on_reply = self._on_reply, None
        if on_reply:
            on_reply(connection, status, self._body)
