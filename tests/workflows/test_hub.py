"""A first download, through the real doit command, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from checkpoints import save_siglip

from ipubuild.models.checkpoints import hub

COMMIT = "c0ffee" + "0" * 34
SETTINGS = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")  # In order of precedence.


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in (*SETTINGS, "HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server(tmp_path):
    folder, downloads = save_siglip(tmp_path / "served", shards=2), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", len(content))
            if content:
                self.send_header("ETag", hashlib.sha256(content).hexdigest())
            else:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            if content := self.do_HEAD():
                downloads.append(self.path)
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as serving:
        threading.Thread(target=serving.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{serving.server_port}", downloads
        serving.shutdown()


def test_a_model_is_downloaded_once_into_a_cache_inside_the_project(project, server):
    endpoint, downloads = server
    project.write({"rules/t.toml": 'model = "acme/tiny"\nprecision = "fp16"\ntiles = 7\n'})
    settings = {"HF_ENDPOINT": endpoint, "HF_HOME": "downloads", "HF_HUB_DISABLE_TELEMETRY": "1"}
    project.doit("t/weights", NO_PROXY="127.0.0.1", **settings)
    assert json.loads(project.read("rules/t.revision.json"))["commit"] == COMMIT
    assert len(downloads) == 4  # The config, the index and two shards.
    project.doit("-a", "t/weights", HF_HUB_OFFLINE="1", **settings)
    assert "source" in project.ran()


@pytest.mark.parametrize("first", range(len(SETTINGS) + 1))
def test_the_cache_is_where_the_hubs_client_has_it(monkeypatch, tmp_path, first):
    for name in SETTINGS[first:]:
        monkeypatch.setenv(name, f"~/{name}")
    asking = [sys.executable, "-c", "from huggingface_hub.constants import *; print(HF_HUB_CACHE, end='')"]
    assert hub.folders(tmp_path)["cache"].as_posix() == os.fsdecode(subprocess.check_output(asking))
