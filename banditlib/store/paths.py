"""Paths as users give them: without a scheme they are on the local file system."""

import glob
import os
import re
from urllib.parse import unquote

from banditlib.core.errors import PASSWORD_IN_URL, BanditError, has_password

PathLike = str | os.PathLike[str]


def normalise(path: PathLike) -> str:
    """An absolute local path, or a URI of another file system."""
    if not isinstance(path, str | os.PathLike):
        raise BanditError(f"expected a path, not {type(path).__name__}")
    text = os.fspath(path)
    if has_password(text):
        raise BanditError(f"{text}: {PASSWORD_IN_URL}")
    if text.startswith("file:/"):
        # A `#` or `?` belongs to the name. To cut the path there would name another folder.
        return unquote(re.sub(r"^file:(//[^/]*)?", "", text))
    # `dbfs:/x` and `hdfs:/x` name no host. A local folder whose name ends in a colon is written `./name:/x`.
    if re.match(r"[a-zA-Z][\w+.-]+:/", text):
        return text.rstrip("/")
    return os.path.realpath(os.path.expanduser(text))  # noqa: PTH111


def require_text(path: str, doing: str = "keep tables in") -> None:
    """Python can name a file by any bytes, but Arrow and Delta cannot."""
    try:
        path.encode()
    except UnicodeEncodeError:
        raise BanditError(f"cannot {doing} {path!a}: the name is not valid UTF-8; rename it") from None


def is_local(path: str) -> bool:
    """For a normalised path."""
    return path.startswith("/")


def from_hadoop(path: str) -> str:
    """A normalised path. Hadoop spells a URI that has no host with one slash or with three."""
    spelt_out = re.sub(r"^([\w+.-]+):/(?!/)", r"\1:///", path)
    return spelt_out.removeprefix("file://")


def for_spark(path: str) -> str:
    """Spark would look for a bare path on the cluster's default file system."""
    return f"file://{path}" if is_local(path) else path


def literal_for_spark(path: str) -> str:
    """For Spark's file readers, which take their path as a glob."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", for_spark(path))


def literal_glob(path: str) -> str:
    """A normalised path as the start of a glob. Local globs are Python's, and others are Hadoop's."""
    return glob.escape(path) if is_local(path) else literal_for_spark(path)
