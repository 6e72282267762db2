"""Sets up obstore, which reads byte ranges from Cloud Storage, S3, Azure and HTTP without holding the GIL.

It takes its endpoint and credentials from the scheme's fsspec client, which has found them in the ways that
the provider documents. So there is nothing to configure twice.
"""

import asyncio
import contextlib
import datetime
import functools
import os
import re
import sys
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from input_pipeline.io.packages import require
from input_pipeline.io.paths import CLIENTS

if TYPE_CHECKING:
    from upath import UPath

# The retries and the timeouts are those of our own policy.
_OPTIONS = {"client_options": {"allow_http": True, "timeout": "1h"}, "retry_config": {"max_retries": 0}}
# obstore asks for credentials again 4 or 5 minutes before they expire. The fsspec clients do the refreshing.
_CREDENTIALS_LIFETIME = datetime.timedelta(minutes=6)
_AWS_ENDPOINT = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com/?")
_SECONDS_TO_FIND_REGION = 10
_BYTES_KEPT_BY_MALLOC = 31 << 20  # glibc adapts to blocks of up to 32 MiB.

_is_usable = True


def _after_fork() -> None:
    global _is_usable
    _is_usable = "obstore" not in sys.modules  # Its threads stay in the parent, so a request would hang.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def client_for(folder: "UPath", filesystem: Any) -> tuple[Any, str]:
    """Returns obstore's client for a folder's bucket or host, and the folder's key in it with a final slash.

    The client is None for a scheme that obstore lacks, and in the fork of a process that has used obstore.
    """
    module = CLIENTS.get(folder.protocol)
    if module not in _MAKERS or not _is_usable:
        return None, ""
    if module == "aiohttp":
        url = urlsplit(str(folder))
        bucket, key = f"{url.scheme}://{url.netloc}", unquote(url.path)
    else:
        bucket, _, key = folder.path.partition("/")
    return _shared_client(module, filesystem, bucket), f"{key.strip('/')}/".lstrip("/")


@functools.cache
def _shared_client(module: str, filesystem: Any, bucket: str) -> Any:
    """Returns the one client, and so the one pool of connections, that all the stores in a bucket use."""
    # Freeing one large block makes glibc keep the memory of later ones, which it would otherwise return to
    # the system and fault in again for each range.
    bytes(_BYTES_KEPT_BY_MALLOC)
    stores, errors = require("obstore.store"), require("obstore.exceptions")
    try:
        return _MAKERS[module](stores, filesystem, bucket)
    except errors.BaseError:  # It reads the environment too, and may refuse a setting there.
        return None


def _expiring(**credentials: Any) -> dict[str, Any]:
    return {**credentials, "expires_at": datetime.datetime.now(datetime.UTC) + _CREDENTIALS_LIFETIME}


def _google(stores: Any, filesystem: Any, bucket: str) -> Any:
    login = filesystem.credentials

    async def token() -> dict[str, Any]:
        await asyncio.to_thread(login.maybe_refresh)
        return _expiring(token=login.credentials.token)

    signing = {"credential_provider": token, "skip_signature": login.credentials is None}
    endpoint = filesystem.base.removesuffix("/storage/v1/")
    return stores.GCSStore(bucket, base_url=endpoint, **signing, **_OPTIONS)


def _amazon(stores: Any, filesystem: Any, bucket: str) -> Any:
    client = filesystem.s3
    login = client._get_credentials()  # noqa: SLF001 (the session lacks those that were given as arguments)

    async def keys() -> dict[str, Any]:
        now = await login.get_frozen_credentials()
        return _expiring(access_key_id=now.access_key, secret_access_key=now.secret_key, token=now.token)

    settings: dict[str, Any] = {"credential_provider": keys} if login else {"skip_signature": True}
    if not _AWS_ENDPOINT.fullmatch(client.meta.endpoint_url):
        settings["endpoint"] = client.meta.endpoint_url
    region = require("fsspec.asyn").sync(filesystem.loop, _region_of, client, bucket)
    return stores.S3Store(bucket, region=region, **settings, **_OPTIONS)


async def _region_of(client: Any, bucket: str) -> str:
    """Returns an S3 bucket's region, which even a refusal names. obstore follows no redirect to it."""
    try:
        response = await asyncio.wait_for(client.head_bucket(Bucket=bucket), _SECONDS_TO_FIND_REGION)
    except Exception as error:
        response = getattr(error, "response", None) or {}
    with contextlib.suppress(KeyError):
        return response["ResponseMetadata"]["HTTPHeaders"]["x-amz-bucket-region"]
    return (client.meta.region_name or "us-east-1").replace("aws-global", "us-east-1")


def _azure(stores: Any, filesystem: Any, container: str) -> Any:
    service = filesystem.service_client
    login, (endpoint, _, signature) = service.credential, service.url.partition("?")

    async def token() -> dict[str, Any]:
        return _expiring(token=(await login.get_token("https://storage.azure.com/.default")).token)

    signing: dict[str, Any] = {"skip_signature": True}
    if hasattr(login, "account_key"):
        signing = {"account_key": login.account_key}
    elif hasattr(login, "get_token"):
        signing = {"credential_provider": token}
    elif signature:
        signing = {"sas_key": signature}
    account = {"account_name": service.account_name, "endpoint": endpoint.rstrip("/")}
    return stores.AzureStore(container, **account, **signing, **_OPTIONS)


def _http(stores: Any, filesystem: Any, origin: str) -> Any:
    return stores.HTTPStore(origin, **_OPTIONS)


_MAKERS = {"gcsfs": _google, "s3fs": _amazon, "adlfs": _azure, "aiohttp": _http}
