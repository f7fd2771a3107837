"""The one exception that users are meant to see, the secrets that it hides, and which errors are worth another try."""

import errno
import re
from collections.abc import Collection, Mapping

HIDDEN = "***"
PASSWORD_IN_URL = "a URL must not hold a password, which would be stored; give credentials in Spark's settings"

_SECRET_WORDS = r"password|passwd|pwd|secret|token|credential|jaas|user[._]info|keystore\.key|\bsas\b|\bsig\b"
_KEY_WORDS = r"(?:access|account|api|private)[._-]?key|signature"
_SECRET_NAME = re.compile(f"{_SECRET_WORDS}|{_KEY_WORDS}", re.IGNORECASE)
# These only say where or how a secret is kept, and would blank out ordinary words.
_HARMLESS_NAME = re.compile(r"(class|type|location|mechanism|provider|url|enabled|ms|seconds)$", re.IGNORECASE)

# As in `password="a b"`, `'ssl.key.password': 'a'` or `?sig=a`. A bare word after a colon is only prose.
_QUOTED = r"""\\?"(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?"""
_ASSIGNED = rf"""\s*=\s*(?:{_QUOTED}|[^\s&;,]+)|['"]\s*:\s*(?:{_QUOTED}|[^\s,}}]+)"""
_NAME_END = rf"account\.key\.[\w.-]+|(?:{_SECRET_NAME.pattern})(?:[._-](?:config|key))?"
_ASSIGNMENT = re.compile(rf"({_NAME_END})(?:{_ASSIGNED})", re.IGNORECASE)
_FOLDER_START = re.compile(r"/\w*$")  # As in the folder `has_token=true` of a partitioned table.
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\d{2,5}/)\S+@")
# Kafka quotes the word at which it stopped, which may be any part of a password.
_JAAS_QUOTE = re.compile(r"\b(key|flag) '.*'(?= in JAAS config)")
_JAAS_SYNTAX = re.compile(r"required|requisite|sufficient|optional|true|false|username|password|[\w.]+LoginModule")

# These say that the path, or what it names, is wrong. Any other code comes from a disk, a network or a busy system.
_LASTING_CODES = {
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.EINVAL,
    errno.ENXIO,
    errno.ESPIPE,
}


def is_secret(name: str) -> bool:
    """Whether a setting or an option of this name holds one."""
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def has_password(url: str) -> bool:
    return bool(_URL_PASSWORD.search(url))


def secret_values(options: Mapping[str, object]) -> set[str]:
    """Each secret among these options, and each of its words, since a parser's error quotes the one it stopped at."""
    values = set()
    for name, value in options.items():
        if is_secret(name) and not isinstance(value, bool):
            all_words = re.findall(r"""[^\s"'=;]+""", str(value))
            words = [word for word in all_words if not _JAAS_SYNTAX.fullmatch(word)]
            pieces = re.findall(r"\w{4,}", " ".join(words))  # Kafka also splits a word at its punctuation.
            values |= {str(value), *words, *pieces}
    return values - {""}


def redact(text: str, known: Collection[str] = ()) -> str:
    """The text without the `known` secrets, and without what is written like one."""
    text = _JAAS_QUOTE.sub(rf"\1 '{HIDDEN}'", text)  # First, since a known secret may be one of Kafka's own words.
    for secret in sorted(known, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    text = _URL_PASSWORD.sub(rf"\1{HIDDEN}@", text)
    return _ASSIGNMENT.sub(_without_value, text)


def _without_value(assignment: re.Match[str]) -> str:
    before = assignment.string[: assignment.start()]
    is_folder = _FOLDER_START.search(before[-100:]) and re.match(r"\w+=\w+/", assignment[0])
    return assignment[0] if is_folder else f"{assignment[1]}={HIDDEN}"


class BanditError(Exception):
    """A problem with the input, the settings or the stored tables. The message is one line and names the cause."""

    def __init__(self, *message: object) -> None:
        """Messages quote paths, settings and other libraries' errors, any of which may hold a secret."""
        super().__init__(*(redact(part) if isinstance(part, str) else part for part in message))


class SparkError(BanditError):
    """Spark itself has failed, or is gone."""


class PassingError(BanditError):
    """A failure of a disk, a connection or a machine, which may be gone when the same work is tried again."""


def is_passing(error: BaseException) -> bool:
    """Whether the same read may succeed if it is tried again. Such an error says nothing about the input."""
    if isinstance(error, TimeoutError | ConnectionError):
        return True
    if "Generic S3 error" in str(error):  # How `deltalake` reports the network, a busy server and an expired token.
        return True
    if not isinstance(error, OSError):
        return False
    # An OSError without a code is how Arrow and gzip report corrupt data.
    return error.errno is not None and error.errno not in _LASTING_CODES


def first_line(error: BaseException) -> str:
    """A library's message, cut to fit into one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
