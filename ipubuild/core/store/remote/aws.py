"""Completes obstore's options for S3. obstore reads no profiles, so those go through boto3."""

import os
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from ipubuild.core.store.remote.backend import Fault

_OWN_CREDENTIALS = {"access_key_id", "secret_access_key", "skip_signature"}
_ENDPOINTS = {"endpoint", "endpoint_url", "endpoint_url_s3"}
_TTL = timedelta(minutes=10)  # botocore gives out no credentials that have less than this left.


def completed(options: dict[str, Any]) -> dict[str, Any]:
    """What the options or the environment say comes first."""
    given = {name.lower().removeprefix("aws_") for name in options}
    given |= {name[4:].lower() for name, value in os.environ.items() if name.startswith("AWS_") and value}
    # Objects are deleted one at a time, and not every server has the bulk request.
    found: dict[str, Any] = {"disable_bulk_delete": True}
    if given.isdisjoint(_OWN_CREDENTIALS):
        if find_spec("boto3"):
            found |= _from_boto3()
        elif "profile" in given:
            raise Fault("AWS_PROFILE is set, and profiles need boto3: pip install boto3")
    given |= {"endpoint"} if given & _ENDPOINTS else set()
    return {name: value for name, value in found.items() if name not in given} | options


def _from_boto3() -> dict[str, Any]:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session()
        if session.get_credentials() is None:
            raise Fault("boto3 found no AWS credentials")
        provider = Boto3CredentialProvider(session, ttl=_TTL)
        provider()  # An expired SSO session shows here, with its cause.
        endpoint = session.client("s3").meta.endpoint_url
    except (BotoCoreError, ClientError, ValueError) as error:
        raise Fault(f"boto3 says: {str(error).rstrip('.')}") from None
    found = {"credential_provider": provider, **provider.config}
    provider.config = {}  # Its region would override the one that was given.
    return found if endpoint.endswith(".amazonaws.com") else found | {"endpoint": endpoint}
