"""PySpark's daemon for Python workers, run from the installed package.

Spark puts its zipped sources and a jar first on the path. Python cannot cache bytecode there, so each worker would
compile PySpark again.
"""

import runpy
import sys

if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if not entry.endswith(("pyspark.zip", "-src.zip", ".jar"))]
    sys.path_importer_cache.clear()
    runpy.run_module("pyspark.daemon", run_name="__main__", alter_sys=True)
