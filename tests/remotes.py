"""Remotes to test against, all on loopback: a mock HTTP server that can misbehave, and the real ones."""

import os
import shlex
import ssl
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

SETTINGS = ("IPUBUILD_REMOTE", "IPUBUILD_SIGNING_KEY", "AWS_", "AZURE_", "GOOGLE_", "SERVICE_ACCOUNT")
FAULTS = ("down", "hang", "stall", "drop", "403", "500", "truncate", "wrong")


def foreign_settings():
    """The names in the environment that could lead a client to anything but its own server."""
    return [name for name in os.environ if name.startswith(SETTINGS) or name.lower().endswith("_proxy")]


def real_server(name, role="write", prefix=None):
    """A client's environment for a fresh part of a server that ci/servers.sh started."""
    lines = (Path(os.environ["IPUBUILD_TEST_SERVERS"]) / name / f"{role}.env").read_text().splitlines()
    settings = dict(shlex.split(line)[1].split("=", 1) for line in lines)
    settings["IPUBUILD_REMOTE"] += f"/{prefix or os.urandom(4).hex()}"
    return settings


def use_real_server(name, monkeypatch):
    if "IPUBUILD_TEST_SERVERS" not in os.environ:
        pytest.skip("needs nginx and SeaweedFS: run the tests through ci/servers.sh")
    for variable, value in real_server(name).items():
        monkeypatch.setenv(variable, value)


def as_bucket(server, monkeypatch):
    settings = {"IPUBUILD_REMOTE": "s3://bucket", "AWS_ENDPOINT_URL": server.url, "AWS_REGION": "r"}
    for name, value in (settings | {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}).items():
        monkeypatch.setenv(name, value)


class Mock(ThreadingHTTPServer):
    """`fault` is one of FAULTS or "slow". It strikes the requests for which `when(method, path)` holds."""

    request_queue_size = 128

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.requests, self.credentials = {}, [], set()
        self.fault, self.when = None, lambda method, path: True
        self.intercept = lambda handler: False  # It returns True if it has answered the request itself.
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
            self.url = self.url.replace("http:", "https:")
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def fail(self, fault):
        self.fault = fault
        if fault == "down":
            self.close()

    def paths(self, method, folder):
        return [path for used, path in self.requests if used == method and f"/{folder}/" in path]

    def close(self):
        if not self.closed.is_set():
            self.closed.set()
            self.shutdown()
            self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def answer(self):
        server, method, path = self.server, self.command, self.path
        if server.intercept(self):
            return
        sent = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        server.requests.append((method, path))
        server.credentials.add(self.headers.get("Authorization"))
        fault = server.fault if server.when(method, path) else None
        self.close_connection = fault in ("hang", "stall", "drop", "truncate")
        if fault == "hang":
            server.closed.wait()
        if fault in ("hang", "drop") or len(sent) < length:
            return
        if fault and fault.isdigit():  # Some servers echo the request.
            self.reply(int(fault), f"{path} {self.headers}".encode(), None)
        elif method == "PUT":
            server.objects[path] = sent
            self.reply(201, b"", None)
        else:
            self.reply(200 if path in server.objects else 404, server.objects.get(path, b""), fault)

    do_GET = do_HEAD = do_PUT = answer

    def do_DELETE(self):
        if not self.server.intercept(self):
            self.reply(405, b"", None)

    def reply(self, status, body=b"", fault=None, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", formatdate(usegmt=True))
        self.end_headers()
        half = len(body) // 2
        if self.command == "HEAD" or not body:
            return
        if fault in ("truncate", "stall"):
            self.wfile.write(body[:half])
            self.server.closed.wait(None if fault == "stall" else 0)
        elif fault == "wrong":
            self.wfile.write(body[:half] + bytes([body[half] ^ 0x55]) + body[half + 1 :])
        elif fault == "slow":
            for at in range(0, len(body), step := len(body) // 30 + 1):
                time.sleep(0.05)
                self.wfile.write(body[at : at + step])
        else:
            self.wfile.write(body)
