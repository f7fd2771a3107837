"""A user's streaming DataFrame as a source of `learn`: what it reads, and its rows as messages."""

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, BinaryType, DataType, MapType, StructType

from banditlib.core.errors import BanditError, redact
from banditlib.core.live_settings import FrameSettings
from banditlib.engines.reading import FRAME
from banditlib.engines.spark import internals
from banditlib.engines.spark.query import FILES_OF_ANY_AGE
from banditlib.engines.spark.sources import ONLY_COMMITTED, rows_as_payloads

# The options of a reader that say which messages it reads. Others may change, or may hold a secret.
_PLACES = ("path", "table", "subscribe", "subscribepattern", "assign", "topic", "streamname")


def describe(frame: DataFrame, name: str) -> FrameSettings:
    if not frame.isStreaming:
        raise BanditError(
            f"the DataFrame of {name} is not streaming; read it with spark.readStream, or give it to replay"
        )
    for column in frame.schema:
        if _holds_bytes(column.dataType):
            raise BanditError(
                f"the DataFrame of {name} has binary values in the column '{column.name}'; "
                'drop it, or decode it, as with from_avro, hex or cast("string")'
            )
    readers = internals.stream_readers(frame)
    if any(reader.options.get("latestfirst", "").lower() == "true" for reader in readers):
        raise BanditError(f"the DataFrame of {name} has the option latestFirst; remove it, as learn goes by time")
    reads = " and ".join(_reader_name(frame.sparkSession, reader) for reader in readers)
    # The job needs the options only to keep their secrets out of its errors.
    options = {f"{place}.{key}": value for place, one in enumerate(readers) for key, value in one.options.items()}
    return FrameSettings.parse({"reads": redact(reads), "columns": frame.columns, "options": options})


def _holds_bytes(kind: DataType) -> bool:
    """JSON would spell them in Base64, which matches no id that a service or `erase` is given."""
    if isinstance(kind, StructType):
        return any(_holds_bytes(field.dataType) for field in kind)
    if isinstance(kind, MapType):
        return _holds_bytes(kind.keyType) or _holds_bytes(kind.valueType)
    if isinstance(kind, ArrayType):
        return _holds_bytes(kind.elementType)
    return isinstance(kind, BinaryType)


def _reader_name(spark: SparkSession, reader: internals.Reader) -> str:
    """A path is spelt as Spark remembers its files: under another name they would be read again."""
    places = {key: reader.options[key] for key in _PLACES if key in reader.options}
    if path := places.get("path"):
        places["path"] = internals.qualified_path(spark, path)
    return " ".join([reader.format, *places.values()])


def as_payloads(frame: DataFrame, is_reward: bool) -> DataFrame:
    payloads = rows_as_payloads(internals.with_options(frame, _safer_defaults), sql.lit(FRAME))
    return payloads.withColumn("is_reward", sql.lit(is_reward))


def _safer_defaults(reader: internals.Reader) -> dict[str, str]:
    """Spark's own would skip old files, and read messages whose transaction was aborted."""
    defaults = FILES_OF_ANY_AGE if reader.is_of_files else ONLY_COMMITTED if reader.format == "kafka" else {}
    return {name: value for name, value in defaults.items() if name.lower() not in reader.options}
