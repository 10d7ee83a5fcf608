"""`cache/policy.toml`: where the store is, and each pool's budget."""

import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core.errors import BuildError, suggestion
from ipubuild.core.files import TOO_DEEP, check_depth, expand_home, read_file

DEFAULT_TEXT = """\
# How long results stay in the local store. Every setting here is optional, and these are the defaults.
version = 1
store = "cache/store"  # IPUBUILD_CACHE_DIR overrides it.
# work = "/tmp"  # Where stages run, outside the project. The default is TMPDIR, or else this.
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
SIZES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
SIZES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
AGES = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
KINDS: dict[type, str] = {str: "a string", list: "a list", dict: "a table", bool: "true or false"}
# tomllib's time and memory grow with the square of a dotted key's length, so it is given no long one.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){1000}""")


class Budget(NamedTuple):
    size: float  # Bytes.
    age: float  # Seconds since last use.


class Policy(NamedTuple):
    store: Path
    pools: dict[str, Budget]
    remote: dict[str, Any]  # The `[remote]` table, as written.
    work: Path
    salt: str
    anonymous: bool


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = read_file(path).decode("utf-8-sig")
        if _LONG_KEY.search(text):
            raise BuildError(f"{path} {TOO_DEEP}")
        entries = tomllib.loads(text)
    except OSError as error:
        raise BuildError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise BuildError(f"{path}: {error}") from None
    except RecursionError:
        raise BuildError(f"{path} {TOO_DEEP}") from None
    check_depth(entries, str(path))
    return entries


def check_table(table: object, known: Iterable[str], where: str) -> None:
    if not isinstance(table, dict):
        raise BuildError(f"{where} must be a table, not {table!r}.")
    for name in table:
        if name not in known:
            raise BuildError(f"{where} has an unknown setting {name!r}. {suggestion(name, known)}")


def load_policy(root: Path) -> Policy:
    path = root / "cache" / "policy.toml"
    defaults = tomllib.loads(DEFAULT_TEXT)
    written = read_toml(path) if os.path.lexists(path) else {}
    defaults |= {"remote": {}, "work": "", "salt": "", "anonymous": False}
    check_table(written, defaults, str(path))
    settings: dict[str, Any] = defaults | written
    if settings["version"] != 1:
        raise BuildError(f"{path} has version {settings['version']!r}, and this ipubuild reads version 1.")
    if type(settings["salt"]) is int:
        settings["salt"] = str(settings["salt"])
    for name in "store", "work", "salt", "anonymous", "pool", "remote":
        if not isinstance(settings[name], kind := type(defaults[name])):
            raise BuildError(f"{path}: {name} must be {KINDS[kind]}.")
    if not settings["store"].strip():
        raise BuildError(f'{path}: store is empty. Name a folder, such as "{defaults["store"]}".')
    pools = {}
    for name, table in (defaults["pool"] | settings["pool"]).items():
        where = f"{path}: pool.{name}"
        if not re.fullmatch(r"[\w-]+", name):
            raise BuildError(f"{where}: a pool's name has only letters, digits, '_' and '-'.")
        check_table(table, ["size", "age"], where)
        table = defaults["pool"].get(name, defaults["pool"]["program"]) | table
        size = quantity(table["size"], SIZES, f"{where}.size", "2 GB")
        pools[name] = Budget(size, quantity(table["age"], AGES, f"{where}.age", "30 days"))
    override = os.environ.get("IPUBUILD_CACHE_DIR")
    store = expand_home(override or settings["store"], "IPUBUILD_CACHE_DIR" if override else f"{path}: store")
    work = _work(root, settings["work"], f"{path}: work")
    return Policy(root / store, pools, settings["remote"], work, settings["salt"], settings["anonymous"])


def _work(root: Path, setting: str, where: str) -> Path:
    """Tools search upward from their folder, so inside the project they would find undeclared files."""
    places = [expand_home(setting, where)] if setting else [os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp"]
    for place in places:
        folder = Path(os.path.realpath(root / place))
        if not folder.is_relative_to(root.resolve()) and (setting or os.access(folder, os.W_OK | os.X_OK)):
            return folder
    raise BuildError(f"{where} must name a folder outside the project, for stages to run in.")


def quantity(text: object, units: Mapping[str, int], where: str, example: str) -> float:
    if text == "unlimited":
        return math.inf
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+?)s?\s*", str(text).lower())
    if not match or match[2] not in units:
        raise BuildError(f'{where} is {text!r}. Write it like "{example}", or "unlimited".')
    return float(match[1]) * units[match[2]]
