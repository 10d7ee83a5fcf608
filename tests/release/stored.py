"""Describes all that a store, a remote, a policy and a means file hold, as JSON.

No task shows this much, so this is the one file here that imports internal modules. If they change, adapt
this file and keep its answers the same.
"""

import json
import os

from release.checkout import sha256

from ipubuild.core.store import leads
from ipubuild.core.store.blob import leaves
from ipubuild.core.store.notes import read_note
from ipubuild.core.store.policy import load_policy
from ipubuild.core.store.remote.remote import Remote
from ipubuild.core.store.remote.settings import load_settings
from ipubuild.core.store.store import Store
from ipubuild.ipu.models import means as mean_codes
from ipubuild.ipu.models import means_file

FIELDS = ("name", "created", "seconds", "peak_rss", "shared", "passed", "summary", "signer")
OPTIONAL_FIELDS = ("origin", "contradicted", "checkout")  # A description has those that are set.


def open_store(root):
    policy = load_policy(root)
    return Store(policy.store, policy.pools)


def local_records(root, names):
    """Each name is POOL/KEY. A record that cannot be read is None."""
    with open_store(root) as store:
        places = {name: name.split("/") for name in names}
        records = {name: store.records.use(key, pool) for name, (pool, key) in places.items()}
        return {name: _describe(store, record, "signature") for name, record in records.items()}


def remote_records(root, keys):
    """Fetches the records that the project's policy trusts, with their blobs. Any other is None."""
    with open_store(root) as store:
        remote = _remote(root, store)
        records = {key: remote.lookup(key) for key in keys}
        remote.fetch([blob for record in records.values() if record for blob in record.stored()])
        return {key: _describe(store, record) for key, record in records.items()}


def revocations(root):
    """Those that the project's policy trusts, by key."""
    with open_store(root) as store:
        found = _remote(root, store).results.revocations()
        return {key: {"until": each.until, "origin": each.origin} for key, each in found.items()}


def latest(root, stages):
    """The key of the remote's newest result for each stage."""
    with open_store(root) as store:
        remote = _remote(root, store)
        return {stage: remote.latest.key(stage) for stage in stages}


def means(root, target):
    """Each centred value's mean in every iteration."""
    digest = json.loads((root / f"rules/{target}.scales.json").read_text())["means"]
    saved = means_file.read(root / f"rules/{target}.means.json", target, digest)
    return {name: [mean_codes.decode(each).tolist() for each in vectors] for name, vectors in saved.items()}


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
        **{name: getattr(remote, name) for name in ("writes", "timeout", "options", "anonymous")},
        "salt": loaded.salt,
        "work": os.path.relpath(loaded.work, root),
        "ca_file": remote.ca_file and str(remote.ca_file.relative_to(root)),
        **{f"pool {name}": f"{pool.size:.0f} B, {pool.age:.0f} s" for name, pool in loaded.pools.items()},
    }


def _remote(root, store):
    return Remote(load_settings(load_policy(root), root), store, print, print)


def _describe(store, record, *also):
    if record is None:
        return None
    outputs = {
        name: f"{blob.kind} {blob.size} {sha256(store.blobs.read(blob))}"
        for name, blob in leaves(record.outputs)
    }
    fields = {field: getattr(record, field) for field in FIELDS}
    fields |= {field: value for field in (*OPTIONAL_FIELDS, *also) if (value := getattr(record, field))}
    if record.log:
        fields["log"] = f"{record.log.size} {sha256(store.blobs.read(record.log))}"
    if leads.is_lead(record):
        fields["read sets"] = leads.read_sets(record)
    elif record.name.startswith("lead/"):
        fields["observations"] = json.loads(record.outputs.inline)  # Today a function's lead has read sets.
    return fields | {"manifest": _digest(record.manifest), "outputs": outputs}


def _digest(value):
    return sha256(json.dumps(value, sort_keys=True).encode())
