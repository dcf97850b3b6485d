"""The real server in a thread, on a free loopback port, and a plain client for it."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from eexit.serving.http import LOOPBACK, create_app, listen, new_server

PATIENCE = 20


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@dataclass
class Reply:
    status: int
    headers: Any
    content: Any


def read_reply(connection):
    with closing(connection):
        response = connection.getresponse()
        body, is_json = response.read(), response.headers["content-type"] == "application/json"
    return Reply(response.status, response.headers, json.loads(body) if is_json else body.decode())


@dataclass
class Client:
    port: int
    service: Any = None

    @property
    def url(self):
        return f"http://{LOOPBACK}:{self.port}"

    def send(self, path, body=None, headers=None):
        """A connection whose reply is yet to be read. A dict is sent as JSON."""
        connection = http.client.HTTPConnection(LOOPBACK, self.port, timeout=PATIENCE)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection

    def __call__(self, path, body=None, headers=None):
        return read_reply(self.send(path, body, headers))

    def raw(self, data):
        connection = socket.create_connection((LOOPBACK, self.port), PATIENCE)
        connection.sendall(data)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self("/metrics").content)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def running(predictor, **options):
    app = create_app(predictor, **options)
    server = new_server(app)
    with listen(LOOPBACK, 0) as listener:
        client = Client(listener.getsockname()[1], app.state.service)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive() and not client.service.held_bytes and not client.service.workers.rows
