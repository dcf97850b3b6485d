"""`eexit serve` under load on loopback. The clients share the machine with it, and each waits for its reply.

python -m benchmarks.serving load MODEL EXPORT   Against offline calls, and plain FastAPI around int8
python -m benchmarks.serving memory EXPORT       100,000 requests, with bad ones and a full queue among them

`load` takes an int8 export of `eexit speedup MODEL`, and sends one of its test rows in each request.
"""

import asyncio
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import psutil
import torch
import uvicorn
import uvloop
from fastapi import Body, FastAPI
from jsonargparse import auto_cli

import eexit
from benchmarks.speedup_time import BATCH, PlainInt8, Texts, in_calls, own_test_rows, parts, race
from eexit.bench import timing
from eexit.serving.http import LOOPBACK, listen

PLAIN, ONE_THREAD = "plain FastAPI", "offline, on one thread"
MOST_SECONDS = 120
"""For one turn."""

Reply = tuple[int, Any, float]
"""The status, the content and the seconds."""


def request(body: bytes, length: int | None = None) -> bytes:
    head = "POST /predictions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body


def asking(text: str) -> bytes:
    return request(json.dumps({"inputs": text}).encode())


def send_all(port: int, clients: int, requests: Iterable[bytes]) -> list[Reply]:
    """Each client keeps its connection, and takes the next request when it has its reply."""
    waiting, replies = enumerate(requests), {}

    async def client() -> None:
        reader, writer = await asyncio.open_connection(LOOPBACK, port)
        for number, content in waiting:
            start = time.perf_counter()
            writer.write(content)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            replies[number] = int(head.split()[1]), json.loads(body), time.perf_counter() - start
        writer.close()

    async def all_clients() -> None:
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), MOST_SECONDS)

    uvloop.run(all_clients())
    return [replies[number] for number in range(len(replies))]


@contextmanager
def eexit_server(folder: str, *options: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "eexit", "serve", folder, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving on"))
            yield int(line.rpartition(":")[2]), psutil.Process(server.pid)
        finally:
            server.terminate()


def serve_plain(model: str, file: Path, listener: socket.socket) -> None:
    """What one would write without eexit. FastAPI runs the function in its pool of threads."""
    classify, app = PlainInt8(model, file, threads=0), FastAPI()

    @app.post("/predictions")
    def predict(inputs: Annotated[str, Body(embed=True)]) -> dict[str, int]:
        return {"label": classify([inputs])[0]}

    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


@contextmanager
def plain_server(model: str, file: str | None) -> Iterator[int]:
    with listen(LOOPBACK, 0) as listener, tempfile.TemporaryDirectory() as scratch:
        options = model, Path(file or Path(scratch, "plain.onnx")), listener
        server = multiprocessing.get_context("fork").Process(target=serve_plain, args=options)
        server.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.terminate()
            server.join()


class Clients:
    """A contestant that sends each text in a request of its own, and keeps the replies."""

    def __init__(self, port: int, count: int) -> None:
        self.port = port
        self.count = count
        self.turns: list[list[tuple[str, Reply]]] = []

    def __call__(self, texts: Texts) -> None:
        self.turns.append(list(zip(texts, send_all(self.port, self.count, map(asking, texts)), strict=True)))

    @property
    def timed(self) -> list[tuple[str, Reply]]:
        return [each for turn in self.turns[1:] for each in turn]  # The first turn warms up.


def differs(served: dict[str, Any], offline: eexit.Prediction) -> bool:
    same_score = abs(served["score"] - offline.score) < 1e-4
    return not (same_score and eexit.Prediction(served["set"], served["label"], served["exit"]) == offline)


def load(
    model: str,
    export: str,
    clients: tuple[int, ...] = (1, 8, 64),
    rows: int = 1000,
    repeats: int = 3,
    plain: str | None = None,
) -> None:
    """Time the servers and the offline predictor, in turns of a random order.

    Args:
        model: The classifier that was sped up.
        export: Its int8 export.
        clients: How many send at once. One is compared with offline calls of one row, more with one call.
        rows: The most test rows to send.
        repeats: Passes over them.
        plain: A file in which to keep the plain model's int8 graph for later.
    """
    print(timing.machine(torch.device("cpu")))
    one_a_core = f"--workers {os.cpu_count()} --threads 1"
    with (
        plain_server(model, plain) as plain_port,
        eexit_server(export) as (port, _),
        eexit_server(export, *one_a_core.split()) as (other_port, _),
    ):
        ports = {"eexit serve": port, one_a_core: other_port, PLAIN: plain_port}
        predictor, one_thread = eexit.load(export), eexit.load(export, threads=1)
        texts = list(own_test_rows(predictor).inputs)[:rows]
        expected = dict(zip(texts, predictor(texts), strict=True))
        for count in clients:
            servers = {name: Clients(each, count) for name, each in ports.items()}
            singly = {
                "offline": partial(in_calls, predictor, 1),
                ONE_THREAD: partial(in_calls, one_thread, 1),
            }
            offline = singly if count == 1 else {"offline": predictor}
            turns = parts(texts, BATCH) if count == 1 else [texts]
            seconds = race(offline | servers, turns, repeats)
            milliseconds = {name: 1000 * own.sum() / repeats / len(texts) for name, own in seconds.items()}
            print(f"{count} at once, {len(texts)} rows")
            for name in offline:
                print(f"  {name}: {milliseconds[name]:.2f} ms a row")
            for name, server in servers.items():
                assert {status for _, (status, _, _) in server.timed} == {200}
                median, tail = 1000 * np.percentile([reply[2] for _, reply in server.timed], [50, 99])
                print(
                    f"  {name}: {1000 / milliseconds[name]:.0f} rows a second, "
                    f"{timing.show(timing.ratio(seconds['offline'], seconds[name]))} of offline, "
                    f"{milliseconds[name] - milliseconds['offline']:+.2f} ms a row, "
                    f"p50 {median:.1f} ms, p99 {tail:.1f} ms"
                )
            served = servers["eexit serve"].timed + servers[one_a_core].timed
            wrong = sum(differs(reply[1], expected[text]) for text, reply in served)
            print(f"  {wrong} of {len(served):,} answers differ from the offline ones.", flush=True)


def hang_up(port: int, content: bytes) -> None:
    with socket.create_connection((LOOPBACK, port)) as connection, suppress(ConnectionError):
        connection.sendall(content)


def memory(export: str, requests: int = 100_000) -> None:
    """Follow the server's memory until it has answered so many requests. 64 clients share 48 places.

    No text comes twice. One request in 20 is malformed or too large, and others hang up.
    """
    predictor, random, statuses, wrong = eexit.load(export), np.random.default_rng(0), Counter(), 0
    words = "the a cat owl fig plum red blue was very good bad".split()  # noqa: SIM905
    bad = cycle([b"{", b'{"inputs": 3}', json.dumps({"inputs": ["a"] * 200}).encode(), b" " * 30_000])
    with eexit_server(export, "--max_queue", "48", "--max_body_bytes", "20000") as (port, server):
        while (answered := statuses[200]) < requests:
            for _ in range(10):
                first = statuses.total()
                texts = [" ".join([*random.choice(words, 1 + n % 20), str(first + n)]) for n in range(1000)]
                sent = list(map(asking, texts))
                sent[::20] = map(request, islice(bad, 50))
                for content in (sent[1], sent[1][:-3], sent[1][:20]) * 5:
                    hang_up(port, content)
                replies = send_all(port, 64, sent)
                statuses.update(status for status, _, _ in replies)
                assert all(status in (200, 429) for row, (status, _, _) in enumerate(replies) if row % 20)
                pairs = zip(replies, predictor(texts), strict=True)
                wrong += sum(status == 200 and differs(served, own) for (status, served, _), own in pairs)
            assert statuses[200] > answered
            megabytes = server.memory_info().rss / 1e6
            print(
                f"{statuses[200]:,} answered: {megabytes:.1f} MB, {server.num_fds()} open files", flush=True
            )
    print(f"Statuses: {dict(statuses)}. {wrong} answers differ from the offline ones.")


if __name__ == "__main__":
    auto_cli([load, memory])
