"""The policy's `[remote]` table, and the environment variables that override it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.files import expand_home
from ipubuild.core.store.policy import Policy
from ipubuild.core.units import AGES, quantity

BUCKETS = ("s3", "gs", "az")
MODES = ("read-write", "read-only")
PUBLIC_KEY = re.compile("ed25519:[0-9a-f]{64}")
# No stage is given these.
SECRETS = ("IPUBUILD_REMOTE", "IPUBUILD_REMOTE_TOKEN", "IPUBUILD_REMOTE_PASSWORD", "IPUBUILD_SIGNING_KEY")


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
    table = policy.remote.only("url", "mode", "pools", "trusted_keys", "timeout", "options", "ca_file")
    # The environment overrides these, but does not excuse a fault in them.
    url, named = table.get("url", str, ""), table.get("ca_file", str, "")
    mode = table.get("mode", str, MODES[0])
    pools = table.get("pools", list, [pool for pool in policy.pools if pool != "candidate"])
    for pool in map(str, pools):
        if pool not in policy.pools:
            raise table.fault("pools", f"has {pool!r}, which is no pool. {suggestion(pool, policy.pools)}")
    trusted = tuple(str(key).strip().lower() for key in table.get("trusted_keys", list, ()))
    for index, key in enumerate(trusted):
        if not PUBLIC_KEY.fullmatch(key):  # It is not shown, as it may be the secret half.
            raise BuildError(
                f"{table.where('trusted_keys')}: entry {index + 1} is not a public key. "
                "One is 'ed25519:' and 64 hexadecimal digits, as `ipubuild keygen` prints it."
            )
    mode = os.environ.get("IPUBUILD_REMOTE_MODE") or mode
    if mode not in MODES:
        raise BuildError(f"The remote's mode cannot be {mode!r}. {suggestion(mode, MODES)}")
    timeout = quantity(table.get("timeout", str, "4 seconds"), AGES, table.where("timeout"), "4 seconds")
    if not timeout:
        raise table.fault("timeout", "must be above zero.")
    url = _absolute((os.environ.get("IPUBUILD_REMOTE") or url).strip(), root)
    named = os.environ.get("IPUBUILD_REMOTE_CA_FILE") or named
    ca_file = root / expand_home(named, "The remote's ca_file") if named else None
    writes, options = mode == MODES[0], table.table("options").entries
    settings = Settings(url, writes, frozenset(pools), trusted, timeout, options, ca_file, policy.anonymous)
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
