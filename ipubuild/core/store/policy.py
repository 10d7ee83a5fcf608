"""`cache/policy.toml`: where the store is, and each pool's budget."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from ipubuild.core import observed
from ipubuild.core.errors import BuildError
from ipubuild.core.files import expand_home
from ipubuild.core.places import USUAL_BASE
from ipubuild.core.tables import Table, parse_toml, read_toml
from ipubuild.core.units import AGES, SIZES, quantity

DEFAULT_TEXT = """\
# How long results stay in the local store. Every setting here is optional, and these are the defaults.
version = 1
store = "cache/store"  # IPUBUILD_CACHE_DIR overrides it.
# work = "/tmp"  # Where stages run, outside the project. Any other folder is in their keys.
# salt = "2"  # It is in every key, so a new one starts the whole team afresh.
# anonymous = true  # Leaves the user and the host out of records.

# A pool over its size loses its least recently used entries, and any entry goes once it has been unused
# for the age. A blob stays while any pool needs it. Add a line to make a pool of your own.
[pool]
program = { size = "4 GB", age = "30 days" }  # graphs, plans, placements, schedules; commands' outputs
kernel = { size = "1 GB", age = "180 days" }  # compiled and linked kernels
weights = { size = "8 GB", age = "60 days" }  # tensor digests and packed layers
package = { size = "8 GB", age = "60 days" }  # packages, counting the weights in them
candidate = { size = "1 GB", age = "2 days" }  # a search's trials
expansion = { size = "500 MB", age = "180 days" }  # memos of geometry
verdict = { size = "unlimited", age = "unlimited" }  # passes and failures
scratch = { size = "4 GB", age = "14 days" }  # tools' own incremental state

# The team's shared cache: a folder, or an http(s), s3, gs or az URL. IPUBUILD_REMOTE overrides the url.
# [remote]
# url = "https://cache.example.com/ipubuild"
# mode = "read-write"  # or "read-only"
# trusted_keys = []  # public keys from `ipubuild keygen`
"""


class Budget(NamedTuple):
    size: float  # Bytes.
    age: float  # Seconds since last use.


class Policy(NamedTuple):
    store: Path
    pools: dict[str, Budget]
    remote: Table
    work: Path  # For a build's temporary files.
    salt: str
    anonymous: bool
    work_setting: str

    @property
    def places(self) -> Path:
        """The folder in which stages run. Unlike `work`, it does not follow TMPDIR."""
        return self.work if self.work_setting else USUAL_BASE


def load_policy(root: Path) -> Policy:
    path, defaults = root / "cache" / "policy.toml", parse_toml(DEFAULT_TEXT.encode(), "the defaults")
    # A remote's URL may hold a password, and may have been written in the wrong place.
    table = Table(read_toml(path) if observed.lexists(path) else {}, str(path), is_secret=True)
    table.check_version(table.entries.get("version", 1), newest=1)
    table.only("version", "store", "work", "salt", "anonymous", "pool", "remote")
    if not (folder := table.get("store", str, defaults["store"])).strip():
        raise table.fault("store", f'is empty. Name a folder, such as "{defaults["store"]}".')
    override = os.environ.get("IPUBUILD_CACHE_DIR")
    store = expand_home(override or folder, "IPUBUILD_CACHE_DIR" if override else table.where("store"))
    work = _work(root, setting := table.get("work", str, ""), table.where("work"))
    pools, salt = _budgets(table.table("pool"), defaults["pool"]), table.text("salt")
    return Policy(
        root / store, pools, table.table("remote"), work, salt, table.get("anonymous", bool, False), setting
    )


def _budgets(pools: Table, defaults: dict[str, dict[str, str]]) -> dict[str, Budget]:
    budgets = {}
    for name in defaults | pools.entries:
        if not re.fullmatch(r"[\w-]+", name):
            raise pools.fault(name, "cannot name a pool. Use letters, digits, '_' and '-'.")
        pool = pools.table(name).only("size", "age")
        given = defaults.get(name, defaults["program"]) | pool.entries
        size = quantity(given["size"], SIZES, pool.where("size"), "2 GB")
        budgets[name] = Budget(size, quantity(given["age"], AGES, pool.where("age"), "30 days"))
    return budgets


def _work(root: Path, setting: str, where: str) -> Path:
    """Chooses a folder for stages outside the project, where a tool that searches upward finds none of it."""
    places = [expand_home(setting, where)] if setting else [os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp"]
    for place in places:
        folder = observed.resolved(root / place)
        is_writable = observed.is_dir(folder) and os.access(folder, os.W_OK | os.X_OK)
        if not folder.is_relative_to(observed.real(root)) and (setting or is_writable):
            return folder
    raise BuildError(f"{where} must name a folder outside the project, for stages to run in.")
