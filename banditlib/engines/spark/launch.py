"""Starting a JVM: finding Java, fetching the jars that match its Spark, and the settings that it is given."""

import importlib.metadata
import importlib.resources
import itertools
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from banditlib.core.errors import BanditError

_JAVA_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "SPARK_SUBMIT_OPTS")
# At its defaults, Java's optimising compiler spends a third of a core on code that only plans each micro-batch.
# The code that handles each message still passes these counts at once.
_LATE_OPTIMISING = [
    "-XX:Tier4InvocationThreshold=200000",
    "-XX:Tier4MinInvocationThreshold=30000",
    "-XX:Tier4CompileThreshold=400000",
    "-XX:Tier4BackEdgeThreshold=1000000",
]

SPARK_LINES = ("4.0", "4.1", "4.2")

logger = logging.getLogger(__name__)


def on_this_machine(master: str) -> bool:
    return master.startswith("local")


def spark_home() -> Path:
    return Path(os.environ.get("SPARK_HOME") or str(importlib.resources.files("pyspark")))


def launch_settings(master: str, long_running: bool) -> dict[str, str]:
    """These would override Spark's own files, so whatever the user has named anywhere is left out."""
    theirs = _users_configuration()
    settings = {}
    if not re.search(r"driver[._-]memory\b", theirs, re.IGNORECASE) and "SPARK_DRIVER_MEMORY" not in os.environ:
        settings["spark.driver.memory"] = "2g"
    if on_this_machine(master):
        # Without its native library Hadoop starts chmod for each file of a checkpoint, and for each checksum file.
        settings["spark.hadoop.fs.AbstractFileSystem.file.impl"] = "org.apache.hadoop.fs.local.RawLocalFs"
        if os.environ.get("PYSPARK_PYTHON") == sys.executable and "spark.pyspark.python" not in theirs:
            settings["spark.python.daemon.module"] = "banditlib.engines.spark.daemon"
        if not _has_java_options(theirs):
            settings["spark.driver.defaultJavaOptions"] = " ".join(_java_options(long_running))
    return {name: value for name, value in settings.items() if not re.search(rf"{re.escape(name)}\b", theirs)}


def _java_options(long_running: bool) -> list[str]:
    options = ["-XX:ReservedCodeCacheSize=256m", "-XX:+UseParallelGC"]
    options.append("-XX:MaxNewSize=256m")  # Otherwise short-lived blocks would come to fill a third of the heap.
    if sys.platform == "linux":
        options.append("-Djdk.lang.Process.launchMechanism=VFORK")
    if long_running:
        options += _LATE_OPTIMISING
    else:  # A short command mostly plans queries, and would not repay the optimising compiler.
        options.append("-XX:TieredStopAtLevel=1")
    return options


def _has_java_options(theirs: str) -> bool:
    """Ours could clash with them: Java does not start with two garbage collectors."""
    in_variables = any("-X" in os.environ.get(name, "") for name in _JAVA_VARIABLES)
    return in_variables or bool(re.search(r"driver\.\w+JavaOptions|--driver-java-options|-XX:", theirs))


def _users_configuration() -> str:
    """The text of all that spark-submit will read, without comments."""
    arguments = os.environ.get("PYSPARK_SUBMIT_ARGS", "")
    folder = Path(os.environ.get("SPARK_CONF_DIR") or spark_home() / "conf")
    files = [folder / "spark-defaults.conf", folder / "spark-env.sh"]
    words = shlex.split(arguments.replace("--properties-file=", "--properties-file "))
    files += [Path(file) for flag, file in itertools.pairwise(words) if flag == "--properties-file"]
    lines = [line for file in files if file.is_file() for line in file.read_text(errors="replace").splitlines()]
    return "\n".join([arguments, *(line for line in lines if not line.lstrip().startswith("#"))])


def spark_line(spark_version: str) -> str:
    """Such as 4.1. It refuses any that Delta is not built for."""
    line = _release(spark_version).rpartition(".")[0]
    if line not in SPARK_LINES:
        raise BanditError(f"banditlib runs on Spark {', '.join(SPARK_LINES)}, and this is Spark {spark_version}")
    return line


def delta_package(spark_version: str) -> str:
    return f"io.delta:delta-spark_{spark_line(spark_version)}_2.13:{importlib.metadata.version('delta-spark')}"


def kafka_package(spark_version: str) -> str:
    return f"org.apache.spark:spark-sql-kafka-0-10_2.13:{_release(spark_version)}"


def s3_package(hadoop_version: str) -> str:
    return f"org.apache.hadoop:hadoop-aws:{_release(hadoop_version)}"


def _release(version: str) -> str:
    """A platform adds its own mark, as in 4.0.2-amzn-0."""
    return ".".join(re.findall(r"\d+", version)[:3])


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which("java", path=str(Path(home, "bin")) if home else None):
        place = f"JAVA_HOME ({home}) holds no Java" if home else "Java is missing"
        raise BanditError(
            f"{place}, and Spark needs version 17 or later: "
            "run `sudo apt-get install openjdk-17-jre-headless` or `brew install openjdk@17`. "
            "Local files of any size can be replayed without it, with --engine embedded"
        )


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "banditlib")


def delta_jars(spark_version: str) -> list[Path]:
    """Spark ships its own builds of all else that Delta depends on, which would be most of the download."""
    return package_jars(delta_package(spark_version), ("com.*:*", "org.*:*", "javax.*:*", "commons-*:*"))


def kafka_jars(spark_version: str) -> list[Path]:
    provided = ("org.apache.hadoop:*", "org.scala-lang*:*", "org.slf4j:*", "org.xerial*:*", "com.*:*", "*.lz4:*")
    return package_jars(kafka_package(spark_version), provided)


def s3_jars(hadoop_version: str) -> list[Path]:
    return package_jars(s3_package(hadoop_version), ("org.wildfly*:*",))


def package_jars(package: str, provided: Sequence[str]) -> list[Path]:
    """Resolving packages on every start would cost seconds and a screen of output, so the jars are kept."""
    folder = cache_folder() / package.replace(":", "-")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                logger.info("Fetching %s into %s", package, folder.parent)
                _fetch(package, provided, folder)
    return sorted(folder.glob("*.jar"))


def _fetch(package: str, provided: Sequence[str], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        nothing = Path(scratch, "nothing.py")
        nothing.touch()
        command = [str(Path(spark_home(), "bin", "spark-submit")), "--master", "local[1]"]
        command += ["--packages", package, "--exclude-packages", ",".join(provided)]
        # Ivy fails on a ~/.m2 that holds a package's description without its jar, so it gets an empty home.
        command += ["--driver-java-options", f"-Duser.home={shlex.quote(scratch)}"]
        command += ["--conf", f"spark.jars.ivy={scratch}", str(nothing)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            lines = done.stderr.strip().splitlines() or ["no output"]
            errors = [line for line in lines if "Exception" in line or "Error" in line]
            cause = errors[0] if errors else lines[-1]
            raise BanditError(f"cannot fetch {package}, which the first run needs a network for: {cause.strip()}")
        Path(scratch, "jars").rename(folder)
