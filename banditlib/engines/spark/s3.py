"""Reaching a bucket from Python just as Spark's connector, S3A, reaches it."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pyspark.sql import SparkSession

from banditlib.engines.spark import internals
from banditlib.engines.spark.query import SPARK_ERRORS
from banditlib.engines.spark.session import S3A
from banditlib.store import s3_access

# Python's requests would not follow these settings if they are given, or the later ones if they are turned off.
_UNLESS_GIVEN = (
    "acl.default",
    "create.storage.class",
    "proxy.host",
    "accesspoint.arn",
    "requester.pays.enabled",
    "signing-algorithm",
    "http.signer.enabled",
    "endpoint.fips",
)
_UNLESS_OFF = ("multiobjectdelete.enable", "create.conditional.enabled", "banditlib.direct")
_PLAIN_NAME = re.compile(r"(?!\.\.?$)[\w:.=+@, -]+", re.ASCII)  # S3's clients disagree on what to make of others.


def obstacle(system: Any, root: str) -> str | None:
    """Why only Spark may write to this folder of Hadoop's file `system`, or None if Python may."""
    if not _is_s3a(system):
        return "its connector is not S3A"
    if not all(map(_PLAIN_NAME.fullmatch, root.split("/")[2:])):
        return "its path has an unusual name"
    if system.getS3EncryptionAlgorithm().getMethod():
        return "S3A is set to encrypt"
    settings = system.getConf()
    names = [name for name in _UNLESS_GIVEN if settings.getTrimmed(f"fs.s3a.{name}", "").lower() not in ("", "false")]
    names += [name for name in _UNLESS_OFF if not settings.getBoolean(f"fs.s3a.{name}", True)]
    if not settings.getPropsWithPrefix("fs.s3a.create.header.").isEmpty():
        names.append("create.header")
    return f"fs.s3a.{names[0]} is set" if names else None


def lend_credentials(system: Any, root: str) -> None:
    if _is_s3a(system) and not s3_access.is_lent(root):
        s3_access.lend(root, _lender(system, root))


def lend_from_running_spark(root: str) -> None:
    """For a reader that needs no Spark itself. A Spark that cannot reach the bucket has nothing to lend."""
    if internals.context_is_running():
        with suppress(*SPARK_ERRORS):
            lend_credentials(internals.hadoop_file_system(SparkSession.builder.getOrCreate(), root), root)


def _is_s3a(system: Any) -> bool:
    return bool(system.getClass().getName() == S3A)


def _lender(system: Any, root: str) -> Callable[[], s3_access.Options]:
    address = _address(system, root)
    providers = system.getS3AInternals().shareCredentials("banditlib")

    def options() -> s3_access.Options:
        return address | _keys(providers.resolveCredentials())

    options()  # A Spark without credentials must fail here, and not once readers depend on it.
    return options


def _address(system: Any, root: str) -> s3_access.Options:
    settings = system.getConf()  # With those of this bucket filled in.
    endpoint = settings.getTrimmed("fs.s3a.endpoint", "")
    region = settings.getTrimmed("fs.s3a.endpoint.region", "")
    if not endpoint or re.fullmatch(r"(https://)?s3([.-][a-z]+-[a-z-]+-\d)?\.amazonaws\.com/?", endpoint):
        return s3_access.address_options(None, region or _region_on_aws(system))

    if not region and re.search(r"\.amazonaws\.com(\.cn)?\b", endpoint):
        region = _region_on_aws(system)
    scheme, _, host = endpoint.rstrip("/").rpartition("://")
    scheme = scheme or ("https" if settings.getBoolean("fs.s3a.connection.ssl.enabled", True) else "http")
    is_address = re.fullmatch(r"[\d.]+(:\d+)?", host)
    in_path = is_address or settings.getBoolean("fs.s3a.path.style.access", False)
    url = f"{scheme}://{host}" if in_path else f"{scheme}://{s3_access.bucket_of(root)}.{host}"
    options = s3_access.address_options(url, region or s3_access.DEFAULT_REGION)
    return options | {"aws_virtual_hosted_style_request": str(not in_path).lower()}


def _region_on_aws(system: Any) -> str:
    """S3A follows a redirection to the bucket's region, and Python's clients do not."""
    return str(system.getS3AInternals().getBucketMetadata().bucketRegion() or s3_access.DEFAULT_REGION)


def _keys(credentials: Any) -> s3_access.Options:
    if credentials.accessKeyId() is None:
        return {"aws_skip_signature": "true"}
    keys = {"aws_access_key_id": credentials.accessKeyId(), "aws_secret_access_key": credentials.secretAccessKey()}
    if credentials.getClass().getSimpleName() == "AwsSessionCredentials":
        keys["aws_session_token"] = credentials.sessionToken()
    return keys
