"""Slow lines, proxies, private CAs and AWS profiles. Every server here is a mock on loopback."""

import hashlib
import json
import subprocess
import time
from contextlib import closing
from datetime import timedelta

import pytest
from obstore import sign
from obstore.store import from_url
from remotes import Mock, as_bucket

from ipubuild.core.errors import BuildError
from ipubuild.core.store.remote import aws, link
from ipubuild.core.store.remote.backend import Fault
from ipubuild.core.store.remote.objects import CHUNK_SIZE
from ipubuild.core.tasks.cache import sharing

BRIEF = 'timeout = "0.5 seconds"'


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch, tmp_path):
    monkeypatch.setattr(link, "BACKOFF", ())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def body_of(handler):
    return handler.rfile.read(int(handler.headers.get("Content-Length", 0)))


def test_a_steady_listing_is_no_silence(mock, clone):
    row = {"type": "file", "size": 1, "mtime": "Sun, 27 Dec 2026 12:00:00 GMT"}
    mock.objects["/v1/chunks/"] = json.dumps([row | {"name": str(name)} for name in range(300)]).encode()
    mock.fault = "slow"  # It takes 1.5 s.
    with clone().remote('timeout = "1 second"').session() as (remote, _):
        assert len(remote.link.listing("chunks")) == 300


@pytest.mark.parametrize("reader", ["slow", "buffering"])
def test_a_steady_upload_is_no_silence(mock, clone, reader):
    def read_slowly(handler):
        for _ in range(32):
            handler.rfile.read(CHUNK_SIZE // 32)
            time.sleep(0.05 if reader == "slow" else 0)
        time.sleep(1.5 if reader == "buffering" else 0)
        handler.reply(201)
        return True

    mock.intercept = read_slowly
    with clone().remote(BRIEF).session() as (remote, _):
        remote.link.put("chunks/x", bytes(CHUNK_SIZE))
        assert remote.link.uploaded_bytes == CHUNK_SIZE


def test_an_upload_that_nobody_reads_is_given_no_more_time(mock, clone):
    mock.intercept = lambda _: mock.closed.wait()
    with clone().remote(BRIEF).session() as (remote, _), pytest.raises(Fault, match=r"silent for 0\.5 s"):
        remote.link.put("chunks/x", bytes(CHUNK_SIZE))


@pytest.mark.parametrize("status", [301, 302, 307, 308])
@pytest.mark.parametrize("host", ["same", "other"])
def test_a_redirect_is_followed_and_credentials_stay_with_their_host(mock, clone, monkeypatch, status, host):
    monkeypatch.setenv("IPUBUILD_REMOTE_TOKEN", "t0ken")
    with closing(Mock()) as other:
        storage = mock if host == "same" else other

        def redirect(handler):
            if not handler.path.startswith("/moved"):
                body_of(handler)
                handler.reply(status, Location=f"{storage.url}/moved{handler.path}")
            return not handler.path.startswith("/moved")

        mock.intercept = redirect
        clone().build()
        assert clone().build() == set()
        assert storage.credentials == {"Bearer t0ken" if host == "same" else None}


def test_a_redirect_loop_is_named(mock, clone, capsys):
    mock.intercept = lambda handler: handler.reply(307, Location=handler.path) or True
    clone().build()
    assert "redirects too many times" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["http", "s3"])
def test_a_size_limit_is_explained(mock, clone, monkeypatch, capsys, kind):
    if kind == "s3":
        as_bucket(mock, monkeypatch)
    mock.fault, mock.when = "413", lambda method, _: method == "PUT"
    clone().build()
    assert "limits the size of an upload" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["read-only", "read-write"])
def test_a_missing_bucket_warns_once(mock, clone, monkeypatch, capsys, mode):
    def refuse(handler):
        body_of(handler)
        handler.reply(404, b"<Error><Code>NoSuchBucket</Code></Error>")
        return True

    as_bucket(mock, monkeypatch)
    clone().remote(f'mode = "{mode}"').build()
    assert not capsys.readouterr().err  # An empty bucket is no missing one.
    mock.intercept = refuse
    clone().remote(f'mode = "{mode}"').build()
    assert capsys.readouterr().err.count("no such bucket") == 1
    with pytest.raises(BuildError, match="no such bucket"):
        clone().task(sharing.verify)


def test_a_bucket_without_bulk_delete_can_be_pruned(mock, clone, monkeypatch):
    def list_or_delete(handler):
        if handler.command == "DELETE":
            mock.objects.pop(handler.path, None)
            handler.reply(204)
        elif "list-type" in handler.path:
            prefix = "/bucket/" + handler.path.partition("prefix=")[2].replace("%2F", "/")
            written = "<LastModified>2026-01-01T00:00:00Z</LastModified>"
            row = f"<Contents><Key>{{}}</Key><Size>1</Size>{written}</Contents>"
            rows = [row.format(path[8:]) for path in list(mock.objects) if path.startswith(prefix)]
            handler.reply(200, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())
        return handler.command == "DELETE" or "list-type" in handler.path

    as_bucket(mock, monkeypatch)
    mock.intercept = list_or_delete  # The mock knows no POST.
    clone().build()
    assert "Results removed: 2" in clone().task(sharing.prune, size="0B")
    assert not mock.objects


@pytest.mark.parametrize("kind", ["https", "s3"])
def test_a_private_ca_can_be_named(clone, tmp_path, monkeypatch, capsys, kind):
    def certify(name, *more):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        words = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.pem", *more]
        subprocess.run(words, cwd=tmp_path, check=True, capture_output=True)
        return (tmp_path / f"{name}.pem").read_text()

    ca = certify("ca", "-addext", "keyUsage=keyCertSign")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    own = certify("server", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    (tmp_path / "both.pem").write_text(own + (tmp_path / "server.key").read_text())
    (tmp_path / "saved.pem").write_bytes(f"\ufeff# Zoë's CA\n{ca}".replace("\n", "\r\n").encode())
    with closing(Mock(tmp_path / "both.pem")) as server:
        monkeypatch.setenv("IPUBUILD_REMOTE", server.url)
        if kind == "s3":
            as_bucket(server, monkeypatch)
        faults = {"": "ca_file can name", "none.pem": "cannot be read", "in.txt": "holds no certificate"}
        for file, message in faults.items():
            clone().remote(f'ca_file = "{file}"').build()
            assert message in capsys.readouterr().err
        clone().remote('ca_file = "../saved.pem"').build()
        monkeypatch.setenv("IPUBUILD_REMOTE_CA_FILE", "~/ca.pem")
        assert clone().build() == set()
        assert not capsys.readouterr().err


@pytest.fixture
def profile(mock, tmp_path, monkeypatch):
    """Writes the profile `team`. Whatever AWS service is asked for, the mock is its endpoint."""
    monkeypatch.setenv("IPUBUILD_REMOTE", "s3://bucket")
    monkeypatch.setenv("AWS_PROFILE", "team")
    (tmp_path / ".aws/sso/cache").mkdir(parents=True)

    def write(*lines):
        usual = ["[profile team]", "region = eu-west-2", f"endpoint_url = {mock.url}"]
        (tmp_path / ".aws/config").write_text("\n".join([*usual, *lines]))

    return write


def signers(mock):
    return {header.split("Credential=")[1].split("/s3/")[0] for header in mock.credentials}


def test_a_profile_gives_credentials_region_and_endpoint(mock, clone, profile):
    profile("aws_access_key_id = dummy", "aws_secret_access_key = dummy")
    assert aws.completed({}, "bucket")["endpoint"] == mock.url  # Else a request could leave loopback.
    clone().build()
    assert clone().build() == set()
    assert {tuple(signer.split("/")[::2]) for signer in signers(mock)} == {("dummy", "eu-west-2")}
    mock.credentials.clear()
    clone().remote(f'options = {{ aws_region = "own", endpoint = "{mock.url}" }}').build()
    assert {signer.split("/")[2] for signer in signers(mock)} == {"own"}


def test_an_sso_session_gives_credentials_until_it_expires(mock, clone, profile, tmp_path, monkeypatch):
    def federate(handler):
        role = {"accessKeyId": "role", "secretAccessKey": "x", "sessionToken": "y", "expiration": 2**42}
        if handler.path.startswith("/federation"):
            handler.reply(200, json.dumps({"roleCredentials": role}).encode())
        return handler.path.startswith("/federation")

    mock.intercept = federate
    monkeypatch.setenv("AWS_ENDPOINT_URL", mock.url)
    profile(
        f"sso_start_url = {mock.url}", "sso_region = eu-west-2", "sso_account_id = 1", "sso_role_name = r"
    )
    token = tmp_path / f".aws/sso/cache/{hashlib.sha1(mock.url.encode()).hexdigest()}.json"
    token.write_text(json.dumps({"accessToken": "dummy", "expiresAt": "2100-01-01T00:00:00Z"}))
    clone().doit("build:t")  # botocore looks for the home folder once, when it is imported.
    assert "2 fetched" in clone().doit("build:t")
    assert {signer.split("/")[0] for signer in signers(mock)} == {"role"}
    token.write_text(json.dumps({"accessToken": "dummy", "expiresAt": "2000-01-01T00:00:00Z"}))
    assert "aws sso login" in clone().doit("build:t")


def test_a_profile_that_cannot_be_used_gets_its_cause(mock, clone, profile, monkeypatch, capsys):
    monkeypatch.setenv("AWS_ENDPOINT_URL", mock.url)
    clone().build()
    assert "profile (team) could not be found" in capsys.readouterr().err
    profile()
    clone().build()
    assert "no AWS credentials" in capsys.readouterr().err
    monkeypatch.setattr(aws, "find_spec", lambda _: None)
    clone().build()
    assert "pip install boto3" in capsys.readouterr().err
    assert not mock.requests


VPC = "https://bucket.vpce-1a-2b.s3.us-east-2.vpce.amazonaws.com"
USUAL, FIPS = "https://s3.us-east-2.amazonaws.com/team", "https://team.s3-fips.us-east-2.amazonaws.com"


@pytest.mark.parametrize(
    "lines, variables, options, expected",
    [
        ("", {}, {}, USUAL),
        ("", {}, {"region": "eu-west-2"}, "https://s3.eu-west-2.amazonaws.com/team"),
        ("", {}, {"region": "us-east-1"}, "https://s3.us-east-1.amazonaws.com/team"),
        ("", {}, {"region": "cn-north-1"}, "https://s3.cn-north-1.amazonaws.com.cn/team"),
        ("", {}, {"virtual_hosted_style_request": True}, "https://team.s3.us-east-2.amazonaws.com"),
        (f"endpoint_url = {VPC}", {}, {}, f"{VPC}/team"),
        (f"endpoint_url = {VPC}/", {}, {}, f"{VPC}/team"),
        (f"services = own\n[services own]\ns3 =\n  endpoint_url = {VPC}", {}, {}, f"{VPC}/team"),
        (f"endpoint_url = {VPC}", {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"}, {}, USUAL),
        (
            f"endpoint_url = {VPC}",
            {"AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "true"},
            {},
            VPC.replace("//", "//team."),
        ),
        ("use_fips_endpoint = true", {"AWS_ENDPOINT_URL_S3": VPC}, {}, f"{VPC}/team"),
        ("use_fips_endpoint = true", {}, {"endpoint": VPC}, f"{VPC}/team"),
        ("use_fips_endpoint = true", {}, {}, FIPS),
        ("endpoint_url = https://s3-fips.us-east-2.amazonaws.com", {}, {}, FIPS),
        ("", {"AWS_USE_FIPS_ENDPOINT": "true"}, {}, FIPS),
        ("", {"AWS_USE_FIPS_ENDPOINT": "false"}, {}, USUAL),
        ("use_fips_endpoint = true", {"AWS_REGION": "us-west-2"}, {}, FIPS.replace("east", "west")),
        ("use_fips_endpoint = true", {}, {"aws_region": "us-west-2"}, FIPS.replace("east", "west")),
        ("use_dualstack_endpoint = true", {}, {}, USUAL.replace("s3.", "s3.dualstack.")),
        (
            "use_fips_endpoint = true",
            {"AWS_USE_DUALSTACK_ENDPOINT": "true"},
            {},
            FIPS.replace("fips", "fips.dualstack"),
        ),
    ],
)
@pytest.mark.parametrize("keys", ["in the profile", "in the environment"])
def test_an_endpoint_at_aws_is_used(tmp_path, monkeypatch, keys, lines, variables, options, expected):
    """Signing a URL shows where a request would go, and sends none."""
    dummies = "aws_access_key_id = dummy\naws_secret_access_key = dummy"
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(f"[default]\nregion = us-east-2\n{dummies}\n{lines}")
    if keys == "in the environment":
        variables = variables | {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    store = from_url("s3://team/p", **aws.completed(options, "team"))
    assert sign(store, "GET", "x", timedelta(1)).partition("?")[0] == f"{expected}/p/x"


def test_fips_is_not_dropped_for_want_of_boto3(monkeypatch):
    options = {"access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-2"}
    monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", "true")
    assert aws.completed(options, "team")["endpoint"] == FIPS
    monkeypatch.setattr(aws, "find_spec", lambda _: None)
    with pytest.raises(Fault, match=r"AWS_USE_FIPS_ENDPOINT.*pip install boto3"):
        aws.completed(options, "team")
