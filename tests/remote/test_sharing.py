import base64
import os
import stat
import threading
import time
import tracemalloc
from dataclasses import replace

import pytest
from projects import DODO, Folder, chain_output, shell
from remotes import real_server

from ipubuild.core.declare.command import command
from ipubuild.core.declare.stage import Family, Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.core.store.blob import digest_of
from ipubuild.core.store.remote import link
from ipubuild.core.store.remote.objects import CHUNK_SIZE, cut
from ipubuild.core.tasks import explain
from ipubuild.core.tasks.cache import sharing
from ipubuild.init import init


@pytest.mark.usefixtures("_either_delivery")
def test_what_one_built_the_other_has(any_remote, clone):
    assert clone().build() == {"upper", "twice"}
    other = clone()
    assert other.build() == set()
    assert {row["outcome"] for row in other.rows.values()} == {"remote"}
    assert other.read("build/t/out") == chain_output("a")
    assert len(other.blobs()) == 1  # Not the output of `upper`, which nothing had to read.
    assert clone("A").build() == {"upper"}


def test_a_model_and_its_verdict_are_shared(shared, tmp_path):
    first, second = (Folder(tmp_path / name) for name in ("first", "second"))
    for folder in first, second:
        list(init(folder.root))
        said = folder.doit("build:mlp", "validate:mlp")
    assert {row["outcome"] for row in second.rows.values()} == {"remote"}
    assert "mlp/validate: passed (the verdict of" in said
    packages = [(folder.root / "build/mlp/mlp.ipupkg").read_bytes() for folder in (first, second)]
    assert packages[0] == packages[1]


def test_a_teammate_with_other_tiles_and_another_batch_packs_no_layer(shared, tmp_path):
    first, second = (Folder(tmp_path / name) for name in ("first", "second"))
    for folder in first, second:
        list(init(folder.root))
    first.doit("build:vit")
    rule = second.read("rules/vit.toml").replace("tiles = 64", "tiles = 48\nbatch = 2")
    second.write({"rules/vit.toml": rule})
    second.doit("build:vit")
    assert second.rows["schedule"]["outcome"] == "ran"
    blobs = {name: row["outcome"] for name, row in second.rows.items() if "weights/" in name}
    assert blobs.pop("weights/folded") and list(blobs.values()) == 4 * ["remote"]


def test_a_no_op_asks_nothing_and_imports_no_client(mock, clone):
    project = clone()
    project.build()
    mock.requests.clear()
    imported = project.doit("build:t", PYTHONPROFILEIMPORTTIME="1")
    assert "ipubuild.core.store.remote.settings" in imported
    assert not [name for name in ("urllib3", "obstore", "nacl", "ssl", "remote.link") if name in imported]
    assert not mock.requests


def test_a_changed_part_moves_alone(any_remote, clone, noise):
    layers = [noise(CHUNK_SIZE + 1000), noise(300_000), noise(10), noise(200_000)]
    author, teammate = clone(), clone()
    author.share("layer", layers[0])
    assert teammate.take(author.share("old", *layers)) == b"".join(layers)
    assert 500_000 < author.moved["uploaded_bytes"] < 505_000
    layers[1] = noise(300_000)
    assert teammate.take(author.share("new", *layers)) == b"".join(layers)
    assert 300_000 < author.moved["uploaded_bytes"] < 305_000
    assert 300_000 < teammate.moved["downloaded_bytes"] < 305_000


def test_transfers_resume_by_the_chunk(mock, clone, noise, monkeypatch):
    monkeypatch.setattr(link, "BACKOFF", ())
    data, author, teammate = noise(2 * CHUNK_SIZE), clone(), clone()
    *others, last = cut([data])
    mock.fault, mock.when = "drop", lambda method, path: method == "PUT" and "/lists/" in path
    with pytest.raises(BuildError):
        author.share("big", data)
    assert not mock.paths("PUT", "results")  # Blobs first, and the record last.
    mock.fault = None
    record = author.share("big", data)
    assert author.moved["uploaded_bytes"] < 1000

    def once_the_others_are_in(method, path):
        if "/chunks/" not in path or digest_of(last) not in path:
            return False
        while len(teammate.blobs()) <= len(others):  # The list is one of them.
            time.sleep(0.01)
        return True

    mock.fault, mock.when = "drop", once_the_others_are_in
    assert teammate.take(record) is None
    mock.fault = None
    assert teammate.take(record) == data
    assert 0 < teammate.moved["downloaded_bytes"] - len(last) < 2000


def test_memory_does_not_grow_with_the_blob(shared, clone):
    count = 60
    with clone().session() as (remote, store), clone().session() as (reader, copy):
        blob = store.blobs.put_chunks(bytes([index]) * CHUNK_SIZE for index in range(count))
        record = replace(clone().share("small", b"x"), outputs=blob)
        for path in shared.glob("results/*"):
            path.unlink()
        tracemalloc.start()
        remote.push(record)
        reader.fetch([blob])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert copy.blobs.is_sound(blob)
    assert peak < count * CHUNK_SIZE / 3


def test_a_family_s_records_are_asked_for_together(mock, clone):
    first, second = clone(), clone()

    def member(key, _):
        return command(f"f/each/{key}", ["sh", "-c", f"echo {key} >{key}"], outputs=[key], tools=[])

    for project in first, second:
        project.write({"names.py": "def names() -> dict[str, int]:\n    return dict.fromkeys('abcdefgh', 0)"})
    target = Target("f", Family("f/each", Stage("f/names", "names:names"), member))
    first.build(target)
    mock.requests.clear()
    together = threading.Barrier(8, timeout=3)  # Once for the leads, and once for the results.
    mock.when = lambda *_: len(mock.requests) > 3 and together.wait()
    assert second.build(target, jobs=1) == set()
    assert not together.broken


def test_read_only_writes_nothing(shared, clone):
    reader = clone().remote('mode = "read-only"')
    assert reader.build() == {"upper", "twice"}
    assert not shared.parent.exists()
    for task, variables in (sharing.push, {}), (sharing.prune, {"size": "0B"}):
        with pytest.raises(BuildError, match="read-only"):
            reader.task(task, **variables)
    clone().build()
    assert clone().remote('mode = "read-only"').build() == set()


def test_a_pull_names_each_stage_that_it_cannot_key(shared, clone):
    def member(key, _):
        if faulty:
            raise ValueError(f"no stage for {key}")
        return command(f"f/each/{key}", ["touch", key], outputs=[key], tools=[])

    author, traveller, faulty = clone(), clone(), False
    for project in author, traveller:
        project.write({"names.py": "def names() -> dict[str, int]:\n    return {'a': 0}"})
    target = Target("f", Family("f/each", Stage("f/names", "names:names"), member))
    author.build(target)
    assert "warning" not in traveller.task(sharing.pull, target)
    faulty = True
    (traveller.root / "in.txt").unlink()
    said = traveller.task(sharing.pull, target)
    assert "nothing was fetched for f/each: " in said
    assert "no stage for a" in said
    assert "nothing was fetched for t/upper: " in said
    assert "t/twice" not in said


def test_push_and_pull(any_remote, clone, monkeypatch):
    author, traveller = clone(), clone()
    author.build(remote=False)
    assert "0 in the store, 2 not to be had" in traveller.task(sharing.pull)
    assert "Results: 2 sent." in author.task(sharing.push)
    assert "2 already there. Uploaded 0 bytes" in author.task(sharing.push)
    assert "2 in the store, 0 not to be had" in traveller.task(sharing.pull, target="t")
    assert len(traveller.blobs()) == 2
    monkeypatch.setenv("IPUBUILD_REMOTE", "off")
    assert traveller.build() == set()
    assert traveller.read("build/t/out") == chain_output("a")
    with pytest.raises(BuildError, match="There is no remote"):
        author.task(sharing.push)


def test_explain_looks_and_downloads_no_blob(shared, clone):
    clone().build()
    other = clone()
    said = other.task(lambda context: explain.run(replace(context, target_name="t")))
    assert said.count("would fetch") == 2
    assert not other.blobs()


def test_only_the_chosen_pools_and_stages_are_shared(shared, clone):
    def stage(name, **settings):
        made = command(f"t/{name}", ["sh", "-c", f"echo {name} >out"], outputs=["out"], tools=[])
        return replace(made, **settings)

    project = clone().remote()
    project.write({"rules/t.toml": shell("private", "echo >out", outputs=["out"], shared=False)})
    project.build()
    with project.open() as context:
        context.engine.settle([stage(name, pool="candidate") for name in ("winner", "loser")])
    project.remote('pools = ["kernel"]').build(Target("p", stage("private")))
    assert "Results: none" in project.task(sharing.push)
    assert not list(shared.glob("results/*"))
    assert project.remote().build(Target("w", stage("winner"))) == set()
    assert len(list(shared.glob("results/*"))) == 2  # With its lead.
    assert clone().build(Target("w", stage("winner"))) == set()


def test_a_push_sends_this_project_s_results_and_no_other_s(shared, clone, tmp_path, monkeypatch):
    monkeypatch.setenv("IPUBUILD_CACHE_DIR", str(tmp_path / "one store"))
    ours, theirs = clone("earlier"), clone("private")
    ours.build(remote=False)
    ours.write({"in.txt": "present"})
    for project in clone("present"), theirs:  # What another checkout made is ours if we would use it.
        project.build(remote=False)
    assert "Results: 4 sent." in ours.task(sharing.push)
    monkeypatch.delenv("IPUBUILD_CACHE_DIR")
    assert [len(clone(text).build()) for text in ("earlier", "present", "private")] == [0, 0, 2]


@pytest.mark.parametrize("then, now", [(True, False), (False, True)])
def test_today_s_rule_decides_what_a_push_shares(shared, clone, then, now):
    def rule(is_shared):
        return {"rules/t.toml": shell("s", "echo >o", outputs=["o"], shared=is_shared)}

    author, teammate = clone(), clone()
    author.write(rule(then))
    author.build(remote=False)
    author.write(rule(now))
    assert ("t/s, as `shared` is false" in author.task(sharing.push)) != now
    teammate.write(rule(True))
    assert teammate.build() == (set() if now else {"s"})


def test_a_push_sends_the_lead_to_a_result_that_another_checkout_made(shared, clone, tmp_path, monkeypatch):
    def project():
        dodo = DODO.replace(
            "tasks()", 'tasks(ipubuild.Target("p", {"o": ipubuild.Stage("p/s", "probe:run")}))'
        )
        code = "import os\ndef run() -> bool:\n    return os.path.exists(os.path.dirname(__file__) + '/x')"
        (made := clone()).write({"dodo.py": dodo, "probe.py": code})
        return made

    store = str(tmp_path / "one store")
    project().doit("build:p", IPUBUILD_CACHE_DIR=store, IPUBUILD_REMOTE="off")
    assert "Results: 1 sent." in project().doit("cache:push", IPUBUILD_CACHE_DIR=store)
    assert "1 fetched" in project().doit("build:p")


def test_a_build_says_once_what_it_does_not_share(shared, clone):
    rule = "".join(shell(name, f"echo >{name}", outputs=[name], shared=False) for name in "ab")
    rule += shell("c", "ln -s /etc/hostname c", outputs=["c"], tools=[])
    rule += shell("d", "echo >d", outputs=["d"], tools=[], pool="kernel")
    rule += shell("e", "echo >e", outputs=["e"], tools=[])
    project = clone().remote('pools = ["program"]')
    project.write({"rules/t.toml": rule})
    assert [line for line in project.doit("build:t").splitlines() if "shared" in line] == [
        "Not shared with the team: t/a, t/b, as `shared` is false; "
        "t/c, as an output is an absolute link; t/d, as the pool kernel is not among the remote's pools."
    ]
    assert "shared" not in project.doit("build:t") + project.doit("-a", "build:t", IPUBUILD_REMOTE="off")


def test_a_second_user_can_write_a_shared_folder(shared, clone):
    shared.parent.mkdir()
    shared.parent.chmod(0o2770)
    before = os.umask(0o077)
    try:
        clone().build()
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in shared.parent.rglob("*")}
    assert modes == {(True, 0o2770), (False, 0o660)}


@pytest.mark.parametrize(
    "settings, in_url, header",
    [
        ({"IPUBUILD_REMOTE_TOKEN": "t0ken\r\n"}, "", "Bearer t0ken"),
        ({"IPUBUILD_REMOTE_USER": "zoë", "IPUBUILD_REMOTE_PASSWORD": "p:@/"}, "", "zoë:p:@/"),
        ({}, "me:p%40ss@", "me:p@ss"),
    ],
)
def test_credentials_are_sent(mock, clone, monkeypatch, settings, in_url, header):
    for name, value in {"IPUBUILD_REMOTE": mock.url.replace("//", f"//{in_url}") + "/", **settings}.items():
        monkeypatch.setenv(name, value)
    clone().build()
    basic = f"Basic {base64.b64encode(header.encode()).decode()}"
    assert mock.credentials == {header if header.startswith("Bearer") else basic}


def test_a_server_with_only_get_and_put_will_do(mock, clone, capsys):
    mock.fault, mock.when = "501", lambda method, _: method == "HEAD"
    clone().build()
    assert clone().build() == set()
    assert not capsys.readouterr().err
    with pytest.raises(BuildError, match="lists no folders"):
        clone().task(sharing.verify)


@pytest.mark.parametrize(
    "url, options",
    [
        ("s3://bucket/p", 'endpoint = "URL", region = "r", access_key_id = "a", secret_access_key = "b"'),
        ("gs://bucket/p", 'base_url = "URL", skip_signature = true, bearer_token = "b"'),
        ("az://container/p", 'endpoint = "URL", account_name = "a", account_key = "Yg=="'),
    ],
)
def test_each_cloud_s_client_reads_and_writes(mock, clone, monkeypatch, url, options):
    monkeypatch.setenv("IPUBUILD_REMOTE", url)
    options = f"options = {{ {options.replace('URL', mock.url)} }}"
    assert clone().remote(options).build() == {"upper", "twice"}
    assert clone().remote(options).build() == set()


@pytest.mark.parametrize("any_remote", ["nginx", "seaweedfs"], indirect=True)
def test_the_set_ups_keep_readers_from_writing_and_strangers_out(any_remote, clone, monkeypatch, capsys):
    clone().build()
    prefix = os.environ["IPUBUILD_REMOTE"].rpartition("/")[2]
    for name, value in real_server(any_remote, "read", prefix).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("IPUBUILD_REMOTE_MODE")
    assert clone().build() == set()
    clone("b").build()
    assert "answered 403" in capsys.readouterr().err
    with pytest.raises(BuildError, match="answered 403"):
        clone().task(sharing.prune, size="0B")
    for name in "IPUBUILD_REMOTE_TOKEN", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "guessed")
    assert clone().build() == {"upper", "twice"}


@pytest.mark.parametrize(
    "line, message",
    [
        ('urll = "x"', "Did you mean 'url'"),
        ('url = "ftp://me:hunter2@host/x"', "remote ftp://host/x is neither"),
        ('mode = "readonly"', "Did you mean 'read-only'"),
        ('pools = ["weight"]', "Did you mean 'weights'"),
        ('trusted_keys = "x"', "must be a list"),
        ('trusted_keys = ["ed25519-secret:hunter2"]', "entry 1 is not a public key"),
        ('timeout = "soon"', "4 seconds"),
        ("ca_file = 1", "must be a string"),
        ('options = "key=hunter2"', "policy.toml: remote.options must be a table"),
        ('trusted_keys = "ed25519-secret:hunter2"', "remote.trusted_keys must be a list"),
    ],
)
def test_a_bad_setting_gets_its_cause(clone, line, message):
    with pytest.raises(BuildError, match=message) as caught:
        clone().remote(line).build()
    assert "hunter2" not in str(caught.value)
