"""The HTTP server: FastAPI on uvicorn, around the one predictor and its scheduler. It needs no torch."""

import asyncio
import ipaddress
import logging
import re
import signal
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from eexit.errors import EexitError
from eexit.serving.http.app import create_app
from eexit.serving.http.settings import API_KEY, ServerSettings, api_key

__all__ = ["ServerSettings", "create_app", "serve"]

logger = logging.getLogger("eexit")

LOOPBACK, PORT = "127.0.0.1", 8000
MOST_HEADER_BYTES = 65_536
UPGRADE = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)
SHUTDOWN_SECONDS = 120
"""How long requests in flight may take after SIGTERM. Only a client that reads no reply needs so long."""


class LimitedHeaders(HttpToolsProtocol):
    """Drops a connection that stalls, or whose headers do not end. uvicorn alone would keep both for ever."""

    timer: asyncio.TimerHandle | None = None
    in_body = False
    outside_body = 0
    """The bytes received since the last of a body, or the end of a request."""

    def restart_timer(self) -> None:
        """When it runs out, `shutdown` closes the connection: at once, or after a reply that is under way."""
        if self.timer:
            self.timer.cancel()
        app: Any = self.config.app
        self.timer = self.loop.call_later(app.state.service.settings.read_timeout, self.shutdown)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.access_log = False  # uvicorn's own option gives way to any handler that is added later.
        self.restart_timer()

    def connection_lost(self, error: Exception | None) -> None:
        if self.timer:
            self.timer.cancel()
        super().connection_lost(error)

    def on_message_begin(self) -> None:
        self.restart_timer()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self.restart_timer()
        self.in_body = True
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        if not self.in_body:
            data = without_upgrade(data)
        self.outside_body += len(data)
        super().data_received(data)
        if self.outside_body > MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers have more than {MOST_HEADER_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self.outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.in_body = False
        self.outside_body = 0
        super().on_message_complete()


def without_upgrade(data: bytes) -> bytes:
    """Java's client offers HTTP/2 with each request, and httptools would then drop the request's body."""
    found = UPGRADE.search(data, 0, max(0, data.find(b"\r\n\r\n") + 2))
    return data[: found.start()] + data[found.end() :] if found else data


def listen(host: str, port: int) -> socket.socket:
    if not host.strip():  # The system would take it for every address.
        raise EexitError("--host must not be empty. Give 0.0.0.0 to listen on every address.")
    if not 0 <= port <= 65_535:
        raise EexitError(f"--port must be from 0 to 65535; got {port}.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise EexitError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def new_server(app: FastAPI) -> uvicorn.Server:
    """It keeps no access log, since an address may hold an input."""
    config = uvicorn.Config(
        app,
        http=LimitedHeaders,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def serve(app: FastAPI, host: str = LOOPBACK, port: int = PORT) -> None:
    """Answer requests until SIGTERM or Ctrl-C, and then finish those in flight. Port 0 takes a free one."""
    server = new_server(app)

    def stop(*_: Any) -> None:
        server.should_exit = True

    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback and api_key() is None:
            logger.warning("Anyone who can reach this address may use the server. Set %s.", API_KEY)
        before = signal.signal(signal.SIGTERM, stop)  # uvicorn raises the signal again when it has finished.
        logger.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
        try:
            server.run([listener])
        finally:
            signal.signal(signal.SIGTERM, before)
