"""The server over real sockets: its formats, its limits, and that no request harms another."""

import base64
import gc
import io
import json
import logging
import math
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from huggingface_hub import InferenceClient
from PIL import Image

import eexit
from eexit.cli import main
from eexit.errors import EexitError
from eexit.inputs import probe_inputs
from eexit.serving.http import create_app
from tests import tiny
from tests.serving.server import PATIENCE, Client, read_reply, running, wait_until

pytestmark = pytest.mark.xdist_group("http")
FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
TEXTS = [text for text, _ in tiny.sentences(120, seed=5)]
TEXT = TEXTS[0]


@pytest.fixture(scope="module")
def predictor(text_run):
    return eexit.load(text_run)


@pytest.fixture(scope="module")
def offline(predictor):
    return dict(zip(TEXTS, predictor(TEXTS), strict=True))


@pytest.fixture(scope="module")
def server(predictor):
    with running(predictor, unanswered_label="ASK", max_rows=40, max_body_bytes=20_000) as client:
        yield client


@pytest.fixture(scope="module")
def images(checkpoint):
    with running(tiny.untrained(checkpoint("vit"), "image"), monitor=False, max_pixels=10_000) as client:
        yield client


class Gate:
    """Holds the model before some of its stages, and records each batch."""

    def __init__(self, engine, monkeypatch, first_held=0):
        self.opened, self.batches, advance = threading.Event(), [], engine.advance

        def held(position, parts, call):
            self.batches.append((position, sum(map(len, parts))))
            assert position < first_held or self.opened.wait(PATIENCE)
            return advance(position, parts, call)

        monkeypatch.setattr(engine, "advance", held)


def queued(client, path, body):
    """Send a request, and wait until it has its place."""
    before, connection = client.service.workers.rows, client.send(path, body)
    wait_until(lambda: client.service.workers.rows > before)
    return connection


def same(served, expected):
    numbers = {"score": pytest.approx(expected.score, abs=1e-4)}
    return served == vars(expected) | numbers | {"scores": pytest.approx(expected.scores, abs=1e-4)}


def file_of(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_many_clients_get_the_offline_answers_and_are_counted(predictor, offline):
    with running(predictor, workers=2) as client, ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda text: client("/predictions", {"inputs": text}).content, TEXTS)
        assert all(map(same, replies, offline.values()))
        exits = [each.exit for each in offline.values()]
        assert len(set(exits)) > 1
        for depth in set(exits):
            assert client.metric("eexit_rows_total", exit=str(depth)) == exits.count(depth)
        unanswered = sum(not each.answered for each in offline.values())
        assert client.metric("eexit_unanswered_rows_total") == unanswered
        assert client.metric("eexit_request_seconds_count", route="/predictions", status="200") == len(TEXTS)
        assert client.metric("eexit_drift_rows_total") == len(TEXTS)
        assert not client.metric("eexit_drift_alarm")
        client("/", {"inputs": ["the " * 40] * 100})
        assert client.metric("eexit_drift_alarm")


def test_each_format_nests_as_its_specification_says(server, offline):
    one, two = [text for text in TEXTS if offline[text].answered][:2]

    def labels(path, inputs, **options):
        def first(value):
            return value[0]["label"] if isinstance(value[0], dict) else list(map(first, value))

        return first(server(path, {"inputs": inputs, **options}).content)

    both = [offline[one].label, offline[two].label]
    assert labels("/predict", one) == labels("/predict", [one], truncate=True, raw_scores=False) == both[0]
    assert labels("/predict", [[one], [two]]) == labels("/", [one, two]) == both
    assert labels("/", one) == labels("/", {"text": one}, options={"wait_for_model": True}) == both[:1]
    scores = {each["label"]: each["score"] for each in server("/predict", {"inputs": one}).content}
    assert scores == pytest.approx(offline[one].scores, abs=1e-4)
    assert "is one pair" in server("/predict", {"inputs": [one, two]}).content["error"]


def test_parameters_add_nothing_to_the_log(server, predictor, monkeypatch, caplog):
    monkeypatch.setitem(predictor.certificate.details, "max_error", 0.05)  # A pipeline would warn of it.
    assert server("/", {"inputs": TEXT, "parameters": {"function_to_apply": "softmax"}}).status == 200
    assert not caplog.records


def test_a_flat_list_of_two_strings_is_one_pair(checkpoint):
    predictor, pair = tiny.untrained(checkpoint("bert"), "text_pair"), ["the cat", "a fig"]
    expected = predictor(tuple(pair))
    with running(predictor, monitor=False) as client:
        flat = client("/predict", {"inputs": pair}).content
        assert {each["label"]: each["score"] for each in flat}[expected.label] == pytest.approx(
            expected.score
        )
        assert client("/predict", {"inputs": [pair]}).content == [flat]
        assert client("/", {"inputs": {"text": pair[0], "text_pair": pair[1]}}).content == [flat]
        assert same(client("/predictions", {"inputs": pair}).content, expected)
        assert "takes a pair" in client("/predict", {"inputs": [pair, ["the"]]}).content["error"]


def test_an_unanswered_row_leads_with_the_reserved_label_even_when_sorted(server, offline):
    for text in (next(text for text in TEXTS if not offline[text].answered), "  "):
        labels = server("/predict", {"inputs": text}).content
        assert labels[0] == {"label": "ASK", "score": 1.0} and len(labels) == 4
        assert all(each["score"] < 1 for each in labels[1:])
        assert server("/", {"inputs": text, "parameters": {"top_k": 1}}).content == [labels[:1]]


def test_the_hubs_own_client_classifies_a_text_and_an_image(server, images, offline, loopback_only):
    text = next(text for text in TEXTS if offline[text].answered)
    best, _ = InferenceClient(server.url).text_classification(text, top_k=2)
    assert (best.label, best.score) == (offline[text].label, pytest.approx(offline[text].score, abs=1e-4))
    image = probe_inputs("image")[0]
    expected = images.service.predictor(image)
    for options in ({}, {"top_k": 3}):  # It sends the file itself, or with options base64.
        found = InferenceClient(images.url).image_classification(file_of(image), **options)
        assert found[0].label == (expected.label if expected.answered else "UNANSWERED")
        scores = {each.label: each.score for each in found if each.label != "UNANSWERED"}
        assert scores == pytest.approx(expected.scores)


def test_a_request_names_its_budget_only_where_the_method_allows_it(server, predictor, offline):
    reply, expected = (
        server("/predictions", {"inputs": TEXTS[:40], "budget": 2}),
        predictor(TEXTS[:40], budget=2),
    )
    assert all(map(same, reply.content, expected)) and reply.headers["X-Eexit-Budget"] == "2"
    assert expected != list(offline.values())[:40]
    searched = eexit.load(FIXTURES / "searched")
    with running(searched) as client:
        assert client("/predictions", {"inputs": TEXT, "budget": 3}).status == 422
    with pytest.raises(EexitError, match="only for the method pathwise"):
        create_app(searched, overload_budget=3)


def test_rows_bring_their_groups_and_an_unknown_one_is_not_logged(text_run, tmp_path, caplog):
    rows = [(text, label, "ab"[len(text) % 2]) for text, label in tiny.sentences(200, seed=6)]
    fresh = tiny.write_csv(tmp_path / "fresh.csv", rows, ("text", "label", "site"))
    data = eexit.DataSettings(str(fresh), group_column="site")
    predictor = eexit.load(eexit.recalibrate(text_run, data, tmp_path / "run", method="mondrian_group"))
    groups = ["a", "b", "confidential"] * 4
    with running(predictor) as client:
        served = client("/predictions", {"inputs": TEXTS[:12], "groups": groups}).content
        assert "Send `groups`" in client("/", {"inputs": TEXT}).content["error"]
    assert "confidential" not in caplog.text
    assert len(served) == 12 and all(map(same, served, predictor(TEXTS[:12], groups=groups)))


def test_requests_share_batches_at_every_exit(predictor, offline, monkeypatch):
    deep = [text for text in TEXTS if offline[text].exit > 1][:6]
    with running(predictor) as client:
        gate = Gate(predictor.engine, monkeypatch)
        first = queued(client, "/predictions", {"inputs": TEXT})
        wait_until(lambda: gate.batches)
        others = [queued(client, "/predictions", {"inputs": text}) for text in deep]
        gate.opened.set()
        for connection, text in zip([first, *others], [TEXT, *deep], strict=True):
            assert same(read_reply(connection).content, offline[text])
    assert (0, len(deep)) in gate.batches and (1, len(deep)) in gate.batches


def test_a_request_returns_while_rows_of_its_batch_go_on(predictor, offline, monkeypatch):
    early, other = [text for text in TEXTS if offline[text].exit == 1][:2]
    deep = next(text for text in TEXTS if offline[text].exit > 1)
    with running(predictor) as client:
        later_stages = Gate(predictor.engine, monkeypatch, first_held=1)
        entry = Gate(predictor.engine, monkeypatch)
        first = queued(client, "/predictions", {"inputs": other})
        wait_until(lambda: entry.batches)
        slow, quick = (queued(client, "/predictions", {"inputs": text}) for text in (deep, early))
        entry.opened.set()
        assert read_reply(first).status == 200 and same(read_reply(quick).content, offline[early])
        assert (0, 2) in entry.batches and client.service.workers.rows == 1
        later_stages.opened.set()
        assert same(read_reply(slow).content, offline[deep])


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/", b"", 422, "not JSON"),
        ("/", b'{"inputs": "\xff"}', 422, "not JSON"),
        ("/", b'{"inputs": "\\ud800"}', 422, "not JSON"),
        ("/", b"[" * 10_000, 422, "not JSON"),
        ("/", b'["a"]', 422, "JSON object"),
        ("/", {}, 422, "inputs must be"),
        ("/", {"inputs": []}, 422, "inputs must be"),
        ("/", {"inputs": ["a", 3]}, 422, "inputs must be"),
        ("/", {"inputs": ["a", ["b", "c"]]}, 422, "Input 1 is a list"),
        ("/", {"inputs": "a", "parameters": {"top_k": 0}}, 422, "top_k"),
        ("/", {"inputs": "a", "parameters": {"function_to_apply": "sigmoid"}}, 422, "softmax"),
        ("/", {"inputs": ["a"] * 41}, 413, "40 rows"),
        ("/", {"inputs": [[[]] * 300]}, 413, "40 rows"),
        ("/", {"inputs": "a" * 20_000}, 413, "20,000 bytes"),
        ("/", [b" " * 15_000] * 2, 413, "20,000 bytes"),  # In chunks, with no length.
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "inputs must be"),
        ("/predict", {"inputs": "a", "raw_scores": True}, 422, "raw_scores"),
        ("/predict", {"inputs": "a " * 200, "truncate": False}, 413, "tokens"),
        ("/predict", {"inputs": "a " * 200, "truncation_direction": "Left"}, 413, "cut on the right"),
        ("/predictions", {"inputs": "a", "budget": 0}, 422, "budget"),
        ("/predictions", {"inputs": "a", "budget": 10**30}, 422, "budget"),
        ("/predictions", {"inputs": "a", "bugdet": 2}, 422, "bugdet"),
        ("/predictions", {"inputs": "a", "groups": ["x", "y"]}, 422, "one entry"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_its_reason(server, path, body, status, message):
    reply = server(path, body)
    assert reply.status == status and reply.content["error_type"] == "Validation"
    assert message in reply.content["error"]


def test_commas_in_a_text_and_an_offer_of_http_2_are_harmless(server, predictor):
    text = 'the "red", \\, ' * 300
    offer = {"Connection": "Upgrade, HTTP2-Settings", "HTTP2-Settings": "AAEAAEAA", "Upgrade": "h2c"}
    assert same(server("/predictions", {"inputs": text}, offer).content, predictor(text))


def test_a_large_request_is_refused_before_its_body_is_sent(server):
    with server.raw(b"POST / HTTP/1.1\r\nContent-Length: 9000000000\r\n\r\n") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    with server.raw(b"POST / HTTP/1.1\r\nName: " + b"a" * 66_000) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_client_that_stalls_is_dropped(predictor):
    with running(predictor, read_timeout=0.2) as client:
        starts = (b"", b"POST / HTTP/1.1\r\nNa", b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        for connection, reply in zip(list(map(client.raw, starts)), (b"", b"", b"HTTP/1.1 408"), strict=True):
            with connection:
                assert connection.recv(12) == reply
        with client.raw(b"POST / HTTP/1.1\r\nContent-Length: 9000000000\r\n\r\n") as refused:
            assert refused.recv(12) == b"HTTP/1.1 413"
            refused.sendall(b"{")  # After this uvicorn would wait for ever.
            assert refused.makefile("rb").read().endswith(b"}")


def test_an_image_is_never_a_path_or_a_link_and_has_limits(images, tmp_path):
    good = file_of(probe_inputs("image")[0])
    (tmp_path / "a.png").write_bytes(good)
    for named in (str(tmp_path / "a.png"), f"file://{tmp_path}/a.png", f"{images.url}/health"):
        for body in ({"inputs": named}, named.encode()):
            reply = images("/", body)
            assert reply.status == 422 and "opens no path" in reply.content["error"]
    encoded = base64.b64encode(good).decode()
    assert len(images("/", {"inputs": [encoded, f"data:image/png;base64,{encoded}"]}).content) == 2
    assert images("/", {"inputs": [encoded] * 5}).status == 413
    assert images("/", file_of(Image.new("1", (101, 100)))).status == 413
    assert images("/", file_of(Image.new("1", (1, 100)))).status == 422
    assert images("/", file_of(Image.new("RGB", (9, 9)), "EPS")).status == 422


def test_a_row_that_fails_in_its_batch_fails_only_its_own_request(images, monkeypatch):
    image, predictor = probe_inputs("image")[0], images.service.predictor
    good, expected = base64.b64encode(file_of(image)).decode(), predictor(image)
    cut_off = base64.b64encode(file_of(image)[:80]).decode()
    gate = Gate(predictor.engine, monkeypatch)
    before, bad, after = (
        queued(images, "/predictions", {"inputs": x}) for x in (good, [good, cut_off], good)
    )
    gate.opened.set()
    assert "Input 1 is not a readable image" in read_reply(bad).content["error"]
    assert same(read_reply(before).content, expected) and same(read_reply(after).content, expected)


def test_no_input_is_logged_even_when_the_model_fails(server, predictor, monkeypatch, caplog):
    tokenised = predictor.engine.tokenised

    def failing(inputs):
        if "confidential" in inputs:
            raise RuntimeError(f"cannot take {inputs}")
        return tokenised(inputs)

    monkeypatch.setattr(predictor.engine, "tokenised", failing)
    with caplog.at_level(logging.DEBUG):
        reply = server("/?confidential", {"inputs": "confidential"})
        assert server("/", {"inputs": "confidential too"}).status == 200
    assert (reply.status, reply.content["error_type"]) == (424, "Backend")
    assert "RuntimeError" in caplog.text and "confidential" not in caplog.text


@pytest.mark.parametrize("overload_budget", [None, 3])
def test_a_full_queue_and_clients_that_hang_up_harm_nobody(predictor, offline, monkeypatch, overload_budget):
    deep = next(text for text in TEXTS if offline[text].exit > 1)
    raised = predictor(deep, budget=overload_budget)
    with running(predictor, max_queue=8, overload_budget=overload_budget) as client:
        gate = Gate(predictor.engine, monkeypatch)
        gone_while_running = queued(client, "/", {"inputs": TEXT})
        wait_until(lambda: gate.batches)
        staying = queued(client, "/predictions", {"inputs": [deep] * 3})
        gone_while_waiting = queued(client, "/", {"inputs": TEXTS[:4]})
        refused = client("/", {"inputs": TEXT})
        assert (refused.status, refused.content["error_type"]) == (429, "Overloaded")
        assert refused.headers["Retry-After"] and client("/health").status == 200
        gone_while_waiting.close()
        wait_until(lambda: client.service.workers.rows == 4)
        client.raw(b"POST / HTTP/1.1\r\nContent-Length: 90\r\n\r\n{").close()
        gone_while_running.close()
        calm, crowded = (queued(client, "/predictions", {"inputs": deep}) for _ in range(2))
        gate.opened.set()
        assert all(same(each, offline[deep]) for each in read_reply(staying).content)
        assert same(read_reply(calm).content, offline[deep]) and same(read_reply(crowded).content, raised)
        assert (raised == offline[deep]) == (overload_budget is None)
        assert client.metric("eexit_overload_budget_rows_total") == bool(overload_budget)
        wait_until(lambda: client.metric("eexit_request_seconds_count", status="499") == 3)
    assert sum(rows for position, rows in gate.batches if position == 0) == 6


def test_requests_leave_nothing_behind():
    def objects_after(count):
        for number in range(count):
            client("/predictions", {"inputs": f"the {number}", "budget": number + 1, "groups": [f"{number}"]})
            client(f"/{number}", b"{")
            client("/", b"{")
        gc.collect()
        return len(gc.get_objects())

    with running(eexit.load(FIXTURES / "export_float32", threads=1)) as client:
        assert -objects_after(20) + objects_after(100) < 50


def test_the_key_guards_all_but_health_and_the_description(predictor, monkeypatch):
    monkeypatch.setenv("EEXIT_API_KEY", "sesame")
    with running(predictor) as client:
        guarded = [(path, {"inputs": TEXT}) for path in ("/", "/predict", "/predictions")]
        for path, body in [*guarded, ("/info", None), ("/metrics", None)]:
            assert client(path, body).status == 401
            for header, status in {
                "Bearer sesam\xe9": 401,
                "Basic sesame": 401,
                "Bearer sesame": 200,
            }.items():
                assert client(path, body, {"Authorization": header}).status == status
        assert client("/health").status == 200 and client("/openapi.json").content["security"]
    monkeypatch.setenv("EEXIT_API_KEY", " ")
    with pytest.raises(EexitError, match="set, but empty"):
        create_app(predictor)


def test_the_server_describes_itself_and_its_page_needs_no_other_host(server, text_run):
    info, stored = server("/info").content, json.loads((text_run.folder / "certificate.json").read_text())
    assert info["certificate"] | {"fingerprints": 0} == stored | {"fingerprints": 0}
    assert info["model_sha"] == stored["fingerprints"]["certificate"] and info["max_client_batch_size"] == 40
    assert list(info["model_type"]["classifier"]["id2label"].values()) == list(text_run.label_names)
    document = server("/openapi.json").content
    assert document["paths"].keys() == {"/", "/predict", "/predictions", "/health", "/info", "/metrics"}
    named = set(re.findall(r"#/components/schemas/([\w-]+)", json.dumps(document)))
    assert named and named <= document["components"]["schemas"].keys()
    links = re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', server("/docs").content)
    assert len(links) == 2 and all(link.startswith("/") and server(link).status == 200 for link in links)


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        ("language", [], "language model"),
        ("export_int8", ["--unanswered_label", "fruit"], "one of the model's labels"),
        ("export_int8", ["--audit", "0.1"], "promises no agreement"),
        ("export_int8", ["--max_rows", "0"], "--max_rows"),
        ("export_int8", ["--read_timeout", str(math.nan)], "read_timeout"),
        ("export_int8", ["--overload_budget", "1"], "above the usual budget"),
        ("export_int8", ["--port", "70000"], "--port"),
        ("export_int8", ["--host", " "], "--host"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(folder, options, message, capsys):
    assert main(["serve", str(FIXTURES / folder), *options]) == 2
    assert message in capsys.readouterr().err


def test_the_command_binds_to_loopback_and_sigterm_finishes_what_is_in_flight(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from eexit.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "serve", FIXTURES / "export_int8", "--port", "0"]
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path))
    del environment["ORT_DISABLE_TELEMETRY"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving"))
            client = Client(int(re.fullmatch(r"Serving on http://127\.0\.0\.1:(\d+)\n", line)[1]))
            body = json.dumps({"inputs": TEXTS}).encode()
            in_flight = client.send("/predictions", body[:-1], {"Content-Length": str(len(body))})
            with closing(client.send("/health")) as idle:
                idle.getresponse().read()
                process.send_signal(signal.SIGTERM)
                assert not idle.sock.recv(1)  # The server has begun to shut down.
            in_flight.send(body[-1:])
            served = read_reply(in_flight).content
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())  # ONNX Runtime's telemetry would keep its device number there.
    assert len(served) == len(TEXTS) and all(map(same, served, eexit.load(FIXTURES / "export_int8")(TEXTS)))
