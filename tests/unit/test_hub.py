"""These tests download a model's files from an imitation of a mirror of the Hugging Face Hub."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler

import pytest
from huggingface_hub import constants, hf_api

from orchestrator.model.hub import fetch
from strategies import UserError
from tests.support.web import serving

COMMIT = "ab" * 20
FILES = {"templates/a.json": b"1", "config.json": b"{}", "a.safetensors": b"22", "a.bin": b"3"}


class Mirror(BaseHTTPRequestHandler):
    """It has the model me/model. It lists the files of the main branch, but not of a commit."""

    def do_HEAD(self):
        path = self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        body, error = FILES.get(name), "EntryNotFound"
        if path == "/api/models/me/model/tree/main":
            listed = [{"type": "file", "path": n, "size": 1, "oid": n} for n in FILES]
            body = json.dumps(listed).encode()
        elif not name:
            error = "Unknown"
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(name.encode()).hexdigest())
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def test_a_model_is_fetched_from_a_mirror_and_then_from_the_cache(tmp_path, monkeypatch):
    with serving(Mirror) as url:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        folder = fetch("model.path", "me/model", ["*.json"], None)
        assert folder.name == COMMIT
        assert fetch("model.path", "me/model", ["a.safetensors"], COMMIT) == folder
        with pytest.raises(UserError, match=r"me/model has no b\.safetensors"):
            fetch("model.path", "me/model", ["b.safetensors"], COMMIT)
        with pytest.raises(UserError, match="fetching it from the Hub failed"):
            fetch("model.path", "me/other", ["*.json"], None)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        for revision in (None, COMMIT):
            assert fetch("model.path", "me/model", ["*.json"], revision) == folder
            assert fetch("model.path", "me/model", ["a.safetensors"], revision) == folder
    found = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.*")}
    assert found == {name: content for name, content in FILES.items() if name != "a.bin"}


def test_a_missing_folder_is_not_blamed_on_the_hub(tmp_path):
    with pytest.raises(UserError, match=r"gone does not exist\. Put it back"):
        fetch("model.path", str(tmp_path / "gone"), ["*.json"], None)
