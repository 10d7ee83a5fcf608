"""Completes obstore's options for S3. obstore reads no profiles, so those go through boto3."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from ipubuild.core.store.remote.backend import Fault

_OWN_CREDENTIALS = {"access_key_id", "secret_access_key", "skip_signature"}
_ENDPOINTS = {"endpoint", "endpoint_url", "endpoint_url_s3"}
_VARIANTS = ("AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT")
_BUCKET_IN_HOST = "virtual_hosted_style_request"
_TTL = timedelta(minutes=10)  # botocore gives out no credentials that have less than this left.


def completed(options: dict[str, Any], bucket: str) -> dict[str, Any]:
    """What the options or the environment say comes first."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_") and value}
    given = {name.lower().removeprefix("aws_"): value for name, value in (variables | options).items()}
    variants = [name for name in _VARIANTS if _is_on(variables.get(name))]
    config = os.path.expandvars(variables.get("AWS_CONFIG_FILE", "~/.aws/config"))
    has_config = "profile" in given or os.access(os.path.expanduser(config), os.R_OK)  # noqa: PTH111
    needs_credentials, needs_endpoint = _OWN_CREDENTIALS.isdisjoint(given), _ENDPOINTS.isdisjoint(given)
    # Objects are deleted one at a time, and not every server has the bulk request.
    found: dict[str, Any] = {"disable_bulk_delete": True}
    if not find_spec("boto3"):
        if needs_credentials and "profile" in given:
            raise Fault("AWS_PROFILE is set, and profiles need boto3: pip install boto3")
        if needs_endpoint and variants:
            raise Fault(f"{variants[0]} is set, and that needs boto3: pip install boto3")
    elif needs_credentials or (needs_endpoint and (variants or has_config)):
        with _session(given.get("region") or given.get("default_region")) as session:
            found |= {"region": session.region_name} if session.region_name else {}
            found |= {"credential_provider": _provider(session)} if needs_credentials else {}
            found |= _endpoint(session, bucket, given) if needs_endpoint else {}
    return {name: value for name, value in found.items() if name not in given} | options


@contextmanager
def _session(region: str | None) -> Iterator[Any]:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield boto3.Session(region_name=region)
    except (BotoCoreError, ClientError, ValueError) as error:
        raise Fault(f"boto3 says: {str(error).rstrip('.')}") from None


def _provider(session: Any) -> object:
    from obstore.auth.boto3 import Boto3CredentialProvider

    if session.get_credentials() is None:
        raise Fault("boto3 found no AWS credentials")
    provider = Boto3CredentialProvider(session, ttl=_TTL)
    provider()  # An expired SSO session shows here, with its cause.
    provider.config = {}  # Its region would override the one that was given.
    return provider


def _endpoint(session: Any, bucket: str, given: dict[str, Any]) -> dict[str, Any]:
    from botocore import UNSIGNED
    from botocore.config import Config

    # A client that signs nothing looks for no credentials.
    url = session.client("s3", config=Config(signature_version=UNSIGNED)).meta.endpoint_url.rstrip("/")
    scheme, _, host = url.partition("://")
    if host in ("s3.amazonaws.com", f"s3.{session.region_name}.amazonaws.com"):
        return {}  # obstore finds these itself, and knows when a kind of bucket has another.
    # A FIPS endpoint takes no bucket in the path, and obstore adds none to a host that it is given.
    if _is_on(given.get(_BUCKET_IN_HOST, host.startswith("s3-fips."))):
        return {"endpoint": f"{scheme}://{bucket}.{host}", _BUCKET_IN_HOST: True}
    return {"endpoint": url}


def _is_on(value: object) -> bool:
    return str(value).lower() in ("true", "1", "on", "yes", "y")
