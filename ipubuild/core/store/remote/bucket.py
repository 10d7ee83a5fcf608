"""A remote in S3, GCS or Azure, through obstore, which finds credentials as each cloud's own tools do."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError, GenericError
from obstore.store import from_url

from ipubuild.core import threads
from ipubuild.core.store.remote import aws
from ipubuild.core.store.remote.backend import (
    ABANDON,
    LAYOUT,
    REVALIDATE,
    TOO_LARGE,
    Alive,
    Busy,
    Fault,
    Listed,
    NoRemote,
    certificates,
)
from ipubuild.core.store.remote.settings import Settings

_RECEIVED_AT_ONCE = 1 << 14
_PROBE_EVERY = 0.5
_SECRET_NAME = re.compile("key|secret|token|password|credential", re.IGNORECASE)
_NO_SUCH_BUCKET = "there is no such bucket"
_SAYS_NO_BUCKET = re.compile("<Code>(NoSuchBucket|ContainerNotFound)</Code>")


class BucketBackend:
    def __init__(self, settings: Settings) -> None:
        url, options = settings.url, settings.options
        named = {**os.environ, **options}.items()
        self._secrets = [str(value) for name, value in named if _SECRET_NAME.search(name)]
        if "@" in url or "?" in url:
            raise Fault("a bucket's credentials go in the environment, and not in its URL")
        # An endpoint is https unless someone writes http:// in it. The link does the retrying.
        client: Any = {"allow_http": True, "timeout": timedelta(seconds=ABANDON)}
        # A bucket also keeps an upload's Cache-Control, and tells it to a CDN that ignores a client's.
        client["default_headers"] = REVALIDATE
        if settings.ca_file:
            client["root_certificate"] = certificates(settings.ca_file)
        if settings.scheme == "s3":
            options = aws.completed(options, bucket=url.split("/")[2])
        with self._faults():
            self._store = from_url(url, client_options=client, retry_config={"max_retries": 0}, **options)

    def get(self, name: str) -> Iterator[memoryview]:
        with self._faults():
            for piece in self._store.get(f"{LAYOUT}/{name}").stream(_RECEIVED_AT_ONCE):
                yield memoryview(piece)

    def has(self, name: str) -> bool:
        with suppress(FileNotFoundError), self._faults():
            self._store.head(f"{LAYOUT}/{name}")
            return True
        return False

    def put(self, name: str, data: bytes, alive: Alive) -> None:
        try:
            with self._probing(name, alive), self._faults():
                self._store.put(f"{LAYOUT}/{name}", data, use_multipart=False)
        except FileNotFoundError:
            raise Fault(_NO_SUCH_BUCKET) from None

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._faults():
            self._store.delete(f"{LAYOUT}/{name}")

    def listing(self, folder: str, alive: Alive) -> Iterator[Listed]:
        with self._probing(f"{folder}/probe", alive), self._faults():
            for page in self._store.list(f"{LAYOUT}/{folder}"):
                alive()
                for row in page:
                    name = row["path"].removeprefix(f"{LAYOUT}/{folder}/")
                    yield Listed(name, row["size"], row["last_modified"].timestamp())

    @contextmanager
    def _probing(self, name: str, alive: Alive) -> Iterator[None]:
        """obstore shows no progress of a request, so a slow one is told from a dead server by asking."""
        ended = threading.Event()

        def probe() -> None:
            with suppress(Fault):
                while not ended.wait(_PROBE_EVERY):
                    with suppress(Busy):
                        self.has(name)
                    alive()

        threads.start(probe)
        try:
            yield
        finally:
            ended.set()

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise NoRemote(_NO_SUCH_BUCKET) if _SAYS_NO_BUCKET.search(str(error)) else error from None
        except (BaseError, ValueError, TypeError) as error:
            # obstore also quotes the URL and the server's reply, either of which may hold credentials.
            text = re.sub(r"\?\S+", "", str(error).partition("\n")[0])
            if _SAYS_NO_BUCKET.search(str(error)):
                raise Fault(_NO_SUCH_BUCKET) from None
            if "status code: 413" in text:
                raise Fault(TOO_LARGE) from None
            if "UnknownIssuer" in str(error):
                raise Fault("TLS failed, as its issuer is unknown; ca_file can name a private CA") from None
            if status := re.search(r"status code: (\d+)", text):
                text = f"it answered {status[1]}"
                if status[1] in ("429", "503"):  # obstore does not pass on Retry-After.
                    raise Busy(text) from None
            for secret in sorted(self._secrets, key=len, reverse=True):
                text = text.replace(secret.strip(), "***") if len(secret.strip()) > 3 else text
            raise Fault(text, may_pass=isinstance(error, GenericError)) from None
