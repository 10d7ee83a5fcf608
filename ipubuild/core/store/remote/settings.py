"""The policy's `[remote]` table, and the environment variables that override it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.files import expand_home
from ipubuild.core.store.policy import AGES, KINDS, Policy, check_table, quantity

BUCKETS = ("s3", "gs", "az")
MODES = ("read-write", "read-only")
PUBLIC_KEY = re.compile("ed25519:[0-9a-f]{64}")
# No stage is given these.
SECRETS = ("IPUBUILD_REMOTE", "IPUBUILD_REMOTE_TOKEN", "IPUBUILD_REMOTE_PASSWORD", "IPUBUILD_SIGNING_KEY")
_WHERE = "cache/policy.toml: remote"


@dataclass(frozen=True)
class Settings:
    url: str = field(repr=False)  # It may hold a password. A folder is an absolute path, and none is "".
    writes: bool
    pools: frozenset[str]
    trusted: tuple[str, ...]
    timeout: float  # Seconds of silence.
    options: dict[str, Any] = field(repr=False)  # For obstore.
    ca_file: Path | None
    anonymous: bool

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0].lower() if "://" in self.url else ""

    @property
    def shown(self) -> str:
        return re.sub(r"(?s)(?<=://).*@", "", self.url).partition("?")[0]


def load_settings(policy: Policy, root: Path) -> Settings:
    defaults: dict[str, Any] = {
        "url": "",
        "mode": MODES[0],
        "pools": [pool for pool in policy.pools if pool != "candidate"],
        "trusted_keys": [],
        "timeout": "4 seconds",
        "options": {},
        "ca_file": "",
    }
    check_table(policy.remote, defaults, _WHERE)
    table = defaults | policy.remote
    for name, default in defaults.items():
        if not isinstance(table[name], type(default)):
            raise BuildError(f"{_WHERE}.{name} must be {KINDS[type(default)]}.")
    for pool in map(str, table["pools"]):
        if pool not in policy.pools:
            raise BuildError(f"{_WHERE}.pools: there is no pool {pool!r}. {suggestion(pool, policy.pools)}")
    trusted = tuple(str(key).strip().lower() for key in table["trusted_keys"])
    for index, key in enumerate(trusted):
        if not PUBLIC_KEY.fullmatch(key):  # It is not shown, as it may be the secret half.
            raise BuildError(
                f"{_WHERE}.trusted_keys: entry {index + 1} is not a public key. "
                "One is 'ed25519:' and 64 hexadecimal digits, as `ipubuild keygen` prints it."
            )
    mode = os.environ.get("IPUBUILD_REMOTE_MODE") or table["mode"]
    if mode not in MODES:
        raise BuildError(f"The remote's mode cannot be {mode!r}. {suggestion(mode, MODES)}")
    timeout = quantity(table["timeout"], AGES, f"{_WHERE}.timeout", "4 seconds")
    if not timeout:
        raise BuildError(f"{_WHERE}.timeout must be above zero.")
    url = _absolute((os.environ.get("IPUBUILD_REMOTE") or table["url"]).strip(), root)
    named = os.environ.get("IPUBUILD_REMOTE_CA_FILE") or table["ca_file"]
    ca_file = root / expand_home(named, "The remote's ca_file") if named else None
    writes, pools = mode == MODES[0], frozenset(table["pools"])
    settings = Settings(url, writes, pools, trusted, timeout, table["options"], ca_file, policy.anonymous)
    if settings.scheme not in ("", "http", "https", *BUCKETS):
        raise BuildError(
            f"The remote {settings.shown} is neither a folder nor an http, https, s3, gs or az URL."
        )
    return settings


def _absolute(url: str, root: Path) -> str:
    if url in ("", "off"):
        return ""
    if url.startswith("file:///"):
        from urllib.parse import unquote

        return unquote(url.removeprefix("file://"), errors="surrogateescape")
    return url if "://" in url else str(root / expand_home(url, "The remote's folder"))
