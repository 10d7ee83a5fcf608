"""A remote that is an HTTP server. Builds need GET and PUT; upkeep needs DELETE and JSON listings."""

import json
import os
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection
from urllib3.exceptions import HTTPError, LocationParseError, ResponseError, SSLError

from ipubuild.core.store.remote.backend import (
    ABANDON,
    LAYOUT,
    REVALIDATE,
    THREADS,
    TOO_LARGE,
    Alive,
    Busy,
    Fault,
    Listed,
    Unsupported,
    certificates,
)
from ipubuild.core.store.remote.settings import Settings

_SENT_AT_ONCE = 1 << 15
_RECEIVED_AT_MOST = 4 << 20  # A read takes what has come, and waits for no more.
_UNSUPPORTED = (405, 501)
_UNLISTED = (400, 403, *_UNSUPPORTED)  # What servers answer for a folder that they will not list.
_NO_LISTING = "it is empty, or lists no folders as nginx does with `autoindex_format json`"
# The kernel would take a whole chunk at once, and hide how far its upload has got.
_LITTLE_UNSENT = (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 1 << 18)


@dataclass(frozen=True)
class _Body:
    """It can be sent again, after a redirect."""

    data: bytes
    alive: Alive

    def __iter__(self) -> Iterator[bytes]:
        for at in range(0, len(self.data), _SENT_AT_ONCE):
            self.alive()
            yield self.data[at : at + _SENT_AT_ONCE]
        self.alive(buffered=len(self.data))  # A proxy may hold it all, and pass it on slowly.


class WebBackend:
    def __init__(self, settings: Settings) -> None:
        try:
            parsed = urllib3.util.parse_url(settings.url)
        except LocationParseError:
            raise Fault("its URL is malformed; a password in it must be percent-encoded") from None
        if "@" in f"{parsed.path}{parsed.query}{parsed.fragment}" and not parsed.auth:
            raise Fault("its URL is ambiguous; write an '@' in a path as %40, and percent-encode a password")
        self._base = parsed._replace(auth=None, query=None, fragment=None).url.rstrip("/")
        self._query = f"?{parsed.query}" if parsed.query else ""
        self._headers = REVALIDATE | _credentials(parsed.auth)
        self._has_served = False
        options: dict[str, Any] = {"maxsize": 4 * THREADS, "timeout": ABANDON}
        options["socket_options"] = [*HTTPConnection.default_socket_options, _LITTLE_UNSENT]
        if settings.ca_file:
            options["ssl_context"] = _trusting(settings.ca_file)
        if (proxy := getproxies().get(str(parsed.scheme))) and not proxy_bypass(str(parsed.netloc)):
            self._pool: urllib3.PoolManager = _through(proxy, options)
        else:
            self._pool = urllib3.PoolManager(**options)

    def get(self, name: str) -> Iterator[bytes]:
        return self._get(f"{LAYOUT}/{name}")

    def has(self, name: str) -> bool:
        with self._request("HEAD", f"{LAYOUT}/{name}", (404, *_UNSUPPORTED)) as response:
            if response.status not in _UNSUPPORTED:
                return response.status != 404
        with self._request("GET", f"{LAYOUT}/{name}", (404,)) as response:
            return response.status != 404

    def put(self, name: str, data: bytes, alive: Alive) -> None:
        headers = {"Content-Length": str(len(data)), "Content-Type": "application/octet-stream"}
        with self._request("PUT", f"{LAYOUT}/{name}", (), headers, _Body(data, alive)):
            pass

    def delete(self, name: str) -> None:
        with self._request("DELETE", f"{LAYOUT}/{name}", (404, *_UNSUPPORTED)) as response:
            if response.status in _UNSUPPORTED:
                raise Unsupported(f"it answered {response.status} to DELETE")

    def listing(self, folder: str, alive: Alive) -> Iterator[Listed]:
        def read(path: str) -> Any:
            text = bytearray()
            for piece in self._get(path, _UNLISTED):
                text += piece
                alive()
            return json.loads(text)

        try:
            try:
                rows = read(f"{LAYOUT}/{folder}/")
            except FileNotFoundError:  # An empty remote, if this server lists anything at all.
                read("")
                return
            for row in rows:
                if row["type"] == "file":
                    yield Listed(row["name"], row["size"], parsedate_to_datetime(row["mtime"]).timestamp())
        except (FileNotFoundError, ValueError, TypeError, LookupError):
            raise Unsupported(_NO_LISTING) from None

    def _get(self, path: str, unsupported: tuple[int, ...] = ()) -> Iterator[bytes]:
        with self._request("GET", path, (404, *unsupported)) as response:
            if response.status == 404:
                raise FileNotFoundError(path)
            if response.status in unsupported:
                raise Unsupported(f"it answered {response.status} when asked to list a folder")
            while piece := response.read1(_RECEIVED_AT_MOST):
                yield piece

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        expected: tuple[int, ...],
        headers: dict[str, str] | None = None,
        body: _Body | None = None,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        try:
            # urllib3 follows redirects, and keeps the credentials from any other host.
            response = self._pool.request(
                method,
                f"{self._base}/{path}{self._query}",
                body=body,
                headers=self._headers | (headers or {}),
                retries=urllib3.Retry(3, connect=0, read=0, other=0, respect_retry_after_header=False),
                preload_content=False,
                decode_content=False,
            )
            try:
                if response.status >= 300 and response.status not in expected:
                    raise self._refusal(method, response)
                self._has_served = True
                yield response
            finally:
                left = response.length_remaining
                if left is not None and left < _SENT_AT_ONCE:
                    response.drain_conn()
                else:
                    response.close()
                response.release_conn()
        except (HTTPError, HTTPException) as error:
            raise Fault(_cause(getattr(error, "reason", None) or error), may_pass=True) from None

    def _refusal(self, method: str, response: urllib3.BaseHTTPResponse) -> Fault:
        status, reason = response.status, f"it answered {response.status} to {method}"
        if status == 413:
            return Fault(TOO_LARGE)
        # A bare 503 comes from a rate limiter, but also from a load balancer whose servers are all down.
        is_throttled = status == 503 and (self._has_served or b"SlowDown" in response.read1(1024))
        told = response.headers.get("Retry-After")
        if status == 429 or is_throttled or (told and status not in (500, 502)):
            return Busy(reason, _seconds(told or "0"))
        return Fault(reason, may_pass=status >= 500 or status == 408)


def _seconds(retry_after: str) -> float:
    """The header holds a number or a date."""
    try:
        if retry_after.strip().isdecimal():
            return float(retry_after)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0


def _credentials(in_url: str | None) -> dict[str, str]:
    if token := os.environ.get("IPUBUILD_REMOTE_TOKEN", "").strip():
        if not (token.isascii() and token.isprintable()):
            raise Fault("IPUBUILD_REMOTE_TOKEN is not one line of ASCII")
        return {"Authorization": f"Bearer {token}"}
    user, _, password = map(unquote, (in_url or "").partition(":"))
    user = os.environ.get("IPUBUILD_REMOTE_USER") or user
    password = os.environ.get("IPUBUILD_REMOTE_PASSWORD") or password
    return urllib3.make_headers(basic_auth=f"{user}:{password}", basic_auth_encoding="utf-8") if user else {}


def _trusting(ca_file: Path) -> ssl.SSLContext:
    context = ssl.create_default_context()
    try:
        context.load_verify_locations(cadata=certificates(ca_file))
    except ssl.SSLError:
        raise Fault(f"its ca_file {ca_file} holds a damaged certificate") from None
    return context


def _through(proxy: str, options: dict[str, Any]) -> urllib3.ProxyManager:
    try:
        parsed = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=unquote(parsed.auth) if parsed.auth else None)
        return urllib3.ProxyManager(parsed._replace(auth=None).url, proxy_headers=headers, **options)
    except (HTTPError, ValueError):
        raise Fault("the proxy in the environment is not an http or https URL") from None


def _cause(error: BaseException) -> str:
    """urllib3's own words can quote the URL, or whatever the server sent."""
    if isinstance(error, SSLError):
        hint = "; ca_file can name a private CA" if "CERTIFICATE_VERIFY_FAILED" in str(error) else ""
        return f"TLS failed: {error}{hint}"
    if isinstance(error, ResponseError):
        return "it redirects too many times"
    cause = error.__cause__
    return cause.strerror if isinstance(cause, OSError) and cause.strerror else "the connection was dropped"
