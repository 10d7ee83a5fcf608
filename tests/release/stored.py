"""Describes all that a store, a remote and a policy hold, as JSON.

No task shows this much, so this is the one file here that imports internal modules. If they change, adapt
this file and keep its answers the same.
"""

import json

from release.checkout import sha256

from ipubuild.store.blob import leaves
from ipubuild.store.notes import read_note
from ipubuild.store.policy import load_policy
from ipubuild.store.remote.remote import Remote
from ipubuild.store.remote.settings import load_settings
from ipubuild.store.store import Store

FIELDS = ("name", "created", "seconds", "peak_rss", "shared", "passed", "summary", "signer")


def open_store(root):
    policy = load_policy(root)
    return Store(policy.store, policy.pools)


def local_records(root, names):
    """Each name is POOL/KEY. A record that cannot be read is None."""
    with open_store(root) as store:
        places = {name: name.split("/") for name in names}
        return {name: _describe(store, store.records.use(key, pool)) for name, (pool, key) in places.items()}


def remote_records(root, keys):
    """Fetches the records that the project's policy trusts, with their blobs. Any other is None."""
    with open_store(root) as store:
        remote = Remote(load_settings(load_policy(root), root), store, print, print)
        records = {key: remote.lookup(key) for key in keys}
        remote.fetch([blob for record in records.values() if record for _, blob in leaves(record.outputs)])
        return {key: _describe(store, record) for key, record in records.items()}


def notes(root, names):
    with open_store(root) as store:
        return {name: _digest(read_note(store.lease, name)) for name in names}


def policy(root):
    loaded = load_policy(root)
    remote = load_settings(loaded, root)
    return {
        "store": str(loaded.store.relative_to(root)),
        "url": remote.url.removeprefix(f"{root}/"),
        "pools": sorted(remote.pools),
        "trusted": list(remote.trusted),
        **{name: getattr(remote, name) for name in ("writes", "timeout", "options")},
        **{f"pool {name}": f"{pool.size:.0f} B, {pool.age:.0f} s" for name, pool in loaded.pools.items()},
    }


def _describe(store, record):
    if record is None:
        return None
    outputs = {
        name: f"{blob.kind} {blob.size} {sha256(store.blobs.read(blob))}"
        for name, blob in leaves(record.outputs)
    }
    fields = {field: getattr(record, field) for field in FIELDS}
    return fields | {"manifest": _digest(record.manifest), "outputs": outputs}


def _digest(value):
    return sha256(json.dumps(value, sort_keys=True).encode())
