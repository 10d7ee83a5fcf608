"""A first download, through the real doit command, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import onnx
import pytest
from checkpoints import save, save_both_towers, save_siglip, tensors_of
from onnx_models import encoder, model

from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.models.checkpoints import hub

COMMIT = "c0ffee" + "0" * 34
SETTINGS = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")  # In order of precedence.
# It is interrupted as the engine interrupts a Python stage.
DOWNLOAD = """
import pathlib, signal, sys
from ipubuild.ipu.models.checkpoints import hub

class Interrupted(KeyboardInterrupt):
    pass

def interrupt(*_):
    raise Interrupted

signal.signal(signal.SIGTERM, interrupt)
try:
    hub.Snapshot(pathlib.Path(sys.argv[1]), "acme/tiny", sys.argv[2], lambda *_: None).with_tensors()
except Interrupted:
    sys.exit(3)
"""


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in (*SETTINGS, "HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server(tmp_path):
    """If `stalls` is "http" or "xet", the next shard comes that way, and stalls until `resume` is set.

    A missing file gets the status `refusal`, and nothing else, if that is set. A mirror answers so.
    """
    folder = save_siglip(tmp_path / "served", shards=2)
    state = SimpleNamespace(downloads=[], stalls=None, stalled=threading.Event(), resume=threading.Event())
    state.folder, state.refusal, state.asked = folder, None, []

    def stall(transport):
        if state.stalls == transport:
            state.stalls = None
            state.stalled.set()
        state.resume.wait()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            state.asked.append(file.name)
            if state.refusal and not content:
                return self.send_error(state.refusal)
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", len(content))
            if content:
                self.send_header("ETag", hashlib.sha256(content).hexdigest())
            else:
                self.send_header("X-Error-Code", "EntryNotFound")
            if content and state.stalls == "xet" and file.suffix == ".safetensors":
                self.send_header("X-Xet-Hash", hashlib.sha256(content).hexdigest())
                self.send_header("X-Xet-Refresh-Route", f"{state.url}/token")
            self.end_headers()
            return content

        def do_GET(self):
            if self.path == "/token":  # Some versions of the client read the headers, and some the body.
                self.send_response(200)
                self.send_header("X-Xet-Cas-Url", f"{state.url}/xet")
                self.send_header("X-Xet-Access-Token", "dummy")
                self.send_header("X-Xet-Token-Expiration", 2**32)
                self.end_headers()
                token = {"casUrl": f"{state.url}/xet", "accessToken": "dummy", "exp": 2**32}
                self.wfile.write(json.dumps(token).encode())
            elif self.path.startswith("/xet/"):
                stall("xet")
            elif content := self.do_HEAD():
                state.downloads.append(self.path)
                self.wfile.write(content[:100])
                if state.stalls == "http" and self.path.endswith(".safetensors"):
                    stall("http")
                with suppress(ConnectionError):
                    self.wfile.write(content[100:])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as serving:
        threading.Thread(target=serving.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{serving.server_port}"
        yield state
        state.resume.set()
        serving.shutdown()


@pytest.fixture
def download(server, tmp_path):
    """Starts a process that downloads the model, and returns it. One that is to stall has done so by then."""
    settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
    environment = os.environ | settings | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "0"}
    environment["HF_HUB_DOWNLOAD_TIMEOUT"] = "600"

    def start(stalls=None):
        server.stalls = stalls
        server.stalled.clear()
        command = [sys.executable, "-c", DOWNLOAD, tmp_path / "hub", COMMIT]
        process = stack.enter_context(subprocess.Popen(command, env=environment))
        stack.callback(process.kill)
        while stalls and not server.stalled.wait(0.05):
            assert process.poll() is None
        return process

    with ExitStack() as stack:
        yield start


def partial_files(folder):
    return set(folder.rglob("*.incomplete"))


def test_a_model_is_downloaded_once_into_a_cache_inside_the_project(project, server):
    project.write({"rules/t.toml": 'model = "acme/tiny"\nprecision = "fp16"\ntiles = 7\n'})
    settings = {"HF_ENDPOINT": server.url, "HF_HOME": "downloads", "HF_HUB_DISABLE_TELEMETRY": "1"}
    project.doit("t/weights", NO_PROXY="127.0.0.1", **settings)
    assert json.loads(project.read("rules/t.revision.json"))["commit"] == COMMIT
    assert len(server.downloads) == 4  # The config, the index and two shards.
    project.doit("-a", "t/weights", HF_HUB_OFFLINE="1", **settings)
    assert "source" in project.ran()


@pytest.fixture
def build(project, server):
    """Runs a task of the rule `t`, and returns what that printed."""

    def build(rule, *arguments, status=0, **more):
        project.write({"rules/t.toml": f'precision = "fp16"\ntiles = 7\n{rule}'})
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": "downloads", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return project.doit(
            *arguments or ["t/source"], status=status, NO_PROXY="127.0.0.1", **settings | more
        )

    return build


@pytest.mark.parametrize(("status", "answer"), [(403, "403 Forbidden"), (404, "404 Not Found")])
def test_a_refusal_is_quoted(build, server, status, answer):
    (server.folder / "config.json").unlink()
    server.refusal = status
    printed = build('model = "acme/tiny"', status=1)
    assert f"the hub answered {answer} for config.json" in printed
    assert "go online" not in printed


def test_nothing_else_is_fetched_for_an_unsupported_model(build, server):
    (server.folder / "config.json").write_text('{"model_type": "bert"}')
    assert 'onnx = "model.onnx"' in build('model = "acme/tiny"', status=1)
    assert set(server.asked) == {"config.json"}


@pytest.mark.parametrize(
    "rule",
    [
        'model = "acme/tiny"',
        'model = "acme/tiny"\nonnx = "m.onnx"',
        'weights = "acme/tiny"\ngraph = "mlp"\nconfig = {tokens = 1, width = 36, hidden = 50000, layers = 1}',
    ],
)
def test_no_weights_are_fetched_for_a_model_that_cannot_fit(build, server, rule):
    save_siglip(server.folder, shards=2, intermediate_size=20_000)
    made = model("(float[1,2048] x) => (float y)", "y = MatMul(x, w:2048x2048)")
    onnx.save(made, server.folder / "m.onnx", save_as_external_data=True, location="m.data")
    for task in "build:t", "fit:t":
        assert "That is its weights alone." in build(rule, task, status=1)
    assert not [name for name in server.asked if name.endswith((".safetensors", ".data"))]


def test_each_tower_fetches_its_own_files_from_a_mirror(build, server):
    server.refusal = 404
    (save_both_towers(server.folder) / "preprocessor_config.json").write_text('{"resample": 1}')
    (server.folder / "processor_config.json").write_text('{"image_processor": {"resample": 0}}')
    assert "preparation/resample  0" in build('model = "acme/tiny"', "dump:t", "stage=describe")
    assert "tokenizer.json" not in server.asked
    build('model = "acme/tiny"\npart = "text"', "t/weights")


def test_an_image_processor_that_was_assumed_offline_is_no_hit_online(build, project, server):
    (server.folder / "preprocessor_config.json").write_text('{"resample": 1}')
    server.refusal, dump = 404, ('model = "acme/tiny"', "dump:t", "stage=describe")
    build(*dump)
    shutil.rmtree(project.store)  # Now only the files that an earlier release fetched are here.
    (server.folder / "processor_config.json").write_text('{"image_processor": {"resample": 0}}')
    assert "could not be asked" in build(*dump, HF_HUB_OFFLINE="1")
    assert "preparation/resample  0" in build(*dump)


def test_an_onnx_file_and_its_external_data_come_from_a_repository_with_no_config(build, server):
    (server.folder / "config.json").unlink()
    onnx.save(encoder(layers=2), server.folder / "m.onnx", save_as_external_data=True, location="m.data")
    build('model = "acme/tiny"\nonnx = "onnx/m.onnx"', "t/weights")
    assert [path.partition("/onnx/")[2] for path in server.downloads] == ["m.onnx", "m.data"]


def test_the_weights_of_a_graph_may_be_a_hub_id_with_no_config(build, project, server):
    sizes = {"tokens": 2, "width": 8, "hidden": 8, "layers": 1}
    (save(server.folder, tensors_of(mlp.graph(**sizes)), {}) / "config.json").unlink()
    server.refusal = 404
    config = "".join(f"config.{key} = {value}\n" for key, value in sizes.items())
    build(f'graph = "mlp"\nweights = "acme/tiny"\nrevision = "v1"\n{config}', "t/weights")
    pinned = json.loads(project.read("rules/t.revision.json"))
    assert (pinned["revision"], pinned["commit"]) == ("v1", COMMIT)


@pytest.mark.parametrize("transport", ["http", "xet"])
def test_an_interrupted_download_leaves_no_partial_file(download, tmp_path, transport):
    process = download(stalls=transport)
    assert partial_files(tmp_path)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 3
    assert not partial_files(tmp_path)


@pytest.mark.parametrize("transport", ["http", "xet"])
def test_what_a_kill_left_is_gone_before_the_next_download_needs_the_room(download, tmp_path, transport):
    killed = download(stalls=transport)
    killed.kill()
    killed.wait()
    assert partial_files(tmp_path)
    download(stalls="http")
    assert len(partial_files(tmp_path)) == 1


def test_a_download_clears_up_after_one_that_was_killed_while_it_ran(download, server, tmp_path):
    process = download(stalls="http")
    (live,) = partial_files(tmp_path)
    live.with_name(f"{live.name.partition('.')[0]}.0123abcd.incomplete").write_text("left")
    server.resume.set()
    assert process.wait(60) == 0
    assert not partial_files(tmp_path)


def test_a_live_download_is_left_alone(download, server, tmp_path):
    process = download(stalls="http")
    (live,) = partial_files(tmp_path)
    live.with_name("dead.0123abcd.incomplete").write_text("left")
    hub._remove_partial_files(tmp_path / "hub", "acme/tiny")
    assert partial_files(tmp_path) == {live}
    server.resume.set()
    assert process.wait(60) == 0


def test_an_unknown_user_s_home_is_a_plain_name(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", "~no-such-user/models")
    assert hub.folders(tmp_path)["cache"] == tmp_path / "~no-such-user/models/hub"


@pytest.mark.parametrize("first", range(len(SETTINGS) + 1))
def test_the_cache_is_where_the_hubs_client_has_it(monkeypatch, tmp_path, first):
    for name in SETTINGS[first:]:
        monkeypatch.setenv(name, f"~/{name}")
    asking = [sys.executable, "-c", "from huggingface_hub.constants import *; print(HF_HUB_CACHE, end='')"]
    assert hub.folders(tmp_path)["cache"].as_posix() == os.fsdecode(subprocess.check_output(asking))
