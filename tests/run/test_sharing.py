"""Pushing and loading, with the hub's real client against a stand-in on loopback."""

import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import safetensors.torch
import torch
from huggingface_hub import ModelCard, constants

import eexit
from eexit.cli import main
from eexit.errors import EexitError
from eexit.metrics.routed import drift_scores
from eexit.run.logits import read_outputs
from eexit.run.sharing import model_card
from eexit.serving.engines.choice import remedy
from tests import tiny

pytestmark = pytest.mark.xdist_group("sharing")
FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
TEXTS = [text for text, _ in tiny.sentences(20, seed=2)]
NAME = "owner/name"
ADDRESS = f"hf://{NAME}"


class StandIn(BaseHTTPRequestHandler):
    """One repository, which takes every file inline. The real hub has a separate store for large ones."""

    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        if path == f"/api/models/{NAME}/tree/main":
            files = hub.commits[hub.main].items()
            return self.reply(
                [{"type": "file", "path": name, "size": len(x), "oid": "0"} for name, x in files]
            )
        if not path.startswith(f"/{NAME}/resolve/"):
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        revision, name = path.split("/", 5)[4:]
        commit = hub.main if revision == "main" else revision
        if (content := hub.commits[commit].get(name)) is None:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.reply(content, 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            hub.created.append(json.loads(body))
            return self.reply({"url": f"{hub.url}/{NAME}"})
        if "/preupload/" in self.path:
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [each | inline for each in json.loads(body)["files"]]})
        if "/commit/" not in self.path:  # The check of a card's header.
            return self.reply({})
        files = dict(hub.commits[hub.main])
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        hub.main = f"{len(hub.commits):040}"
        hub.commits[hub.main] = files
        return self.reply({"commitOid": hub.main, "commitUrl": f"{hub.url}/{NAME}/commit/{hub.main}"})


@pytest.fixture
def hub(loopback_only, monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.url, server.main = f"http://127.0.0.1:{server.server_port}", "0" * 40
        server.commits, server.created, server.asked = {server.main: {}}, [], []
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_pushed_run_predicts_the_same_and_holds_no_rows(hub, text_run, role_files):
    assert main(["push", str(text_run.folder), ADDRESS]) == 0
    files, rows = hub.commits[hub.main], Path(role_files["test"]).read_text().splitlines()[1:]
    texts = [row.partition(",")[0].encode() for row in rows]
    assert any(text in (text_run.folder / "report.html").read_bytes() for text in texts)
    for private in texts:
        assert not [name for name, content in files.items() if private in content], private
    assert "report.html" in files and not {"logits.npz", "rows.safetensors", "config.yaml"} & files.keys()
    assert hub.created[0].get("private") or hub.created[0]["visibility"] == "private"
    card = ModelCard(files["README.md"].decode())
    assert card.data.pipeline_tag == "text-classification"
    assert text_run.certificate.statement in card.text.replace("\\", "")
    assert f"{text_run.metrics.coverage:.3f}" in card.text

    fetched = eexit.load(ADDRESS)
    assert fetched(TEXTS, monitor=fetched.monitor()) == eexit.load(text_run)(TEXTS)
    assert fetched.name == NAME and str(fetched.run)
    assert "--device cuda" in remedy(fetched.run, "eager", torch.device("cuda"))
    with pytest.raises(EexitError, match=f"hf download {NAME}"):
        eexit.evaluate(ADDRESS)


def test_a_push_replaces_the_last_and_a_revision_names_either(hub, text_run, monkeypatch):
    eexit.push(text_run, ADDRESS, examples=True, evidence=True)
    first = hub.main
    for name in ("report.html", "logits.npz", "certificate.json"):
        assert hub.commits[first][name] == (text_run.folder / name).read_bytes()
    eexit.push(FIXTURES / "export_int8", ADDRESS)
    assert not {"weights.safetensors", "logits.npz", "report.html"} & hub.commits[hub.main].keys()
    expected = eexit.load(FIXTURES / "export_int8")(TEXTS)
    assert eexit.load(ADDRESS)(TEXTS) == expected
    assert eexit.load(f"{ADDRESS}@{first}").certificate == text_run.certificate
    assert not any("logits" in path for path in hub.asked)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert eexit.load(ADDRESS)(TEXTS) == expected and not hub.asked


def test_a_language_model_goes_without_its_test_prompts(hub, capsys):
    own = safetensors.torch.load_file(FIXTURES / "language/generation.safetensors")
    eexit.push(FIXTURES / "language", ADDRESS)
    pushed = safetensors.torch.load(hub.commits[hub.main]["generation.safetensors"])
    assert own.keys() - pushed.keys() == {"prompts", "prompt_lengths"}
    assert "states.safetensors" not in hub.commits[hub.main]
    outputs = []
    for source in (ADDRESS, str(FIXTURES / "language")):
        assert main(["generate", source, "the cat", "--max_new_tokens", "4"]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]


def test_what_cannot_be_shared_is_refused_and_a_path_uses_no_network(hub):
    for path in (NAME, Path(ADDRESS)):
        with pytest.raises(EexitError, match="folder"):
            eexit.load(path)
    assert not hub.asked
    for address, message in {
        "hf://name": "not of the form",
        "hf://owner/other": "cannot be fetched",
        ADDRESS: "has no certificate.json",
    }.items():
        with pytest.raises(EexitError, match=message):
            eexit.load(address)
    with pytest.raises(EexitError, match="no model to share"):
        eexit.push(FIXTURES / "from_logits", ADDRESS)
    hub.commits[hub.main]["README.md"] = b"Another model."
    with pytest.raises(EexitError, match="holds files, and no run"):
        eexit.push(FIXTURES / "export_int8", ADDRESS)
    assert len(hub.commits) == 1


def test_the_card_keeps_the_users_words_as_text(text_run):
    odd = text_run.certificate.model_copy(update={"warnings": ("<img src=x>\n# [a](b)",)})
    assert r"- \<img src=x\> \# \[a\](b)" in model_card(text_run.folder, odd, ADDRESS).splitlines()


def test_a_run_predicts_and_is_monitored_without_its_logits(text_run, tmp_path):
    folder, whole = shutil.copytree(text_run.folder, tmp_path / "run"), eexit.load(text_run)
    (folder / "logits.npz").write_bytes(b"Loading does not hash this.")
    assert eexit.load(folder)(TEXTS) == whole(TEXTS)
    for name in ("logits.npz", "rows.safetensors"):
        (folder / name).unlink()
    stored = read_outputs(text_run.folder / "logits.npz")[0]["calibration"]
    expected = drift_scores(stored, text_run.rule.schedule[:1])
    assert (eexit.load(folder).monitor_scores() == expected).all()
    with pytest.raises(EexitError, match="is missing"):
        eexit.evaluate(folder)
