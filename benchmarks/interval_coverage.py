"""Bias and interval coverage of every estimator, over seeded synthetic logs whose truth is known.

python benchmarks/interval_coverage.py [--logs N] [--learner-logs N] [--events N]
"""

import argparse
import sys
from pathlib import Path

import pandas as pd

sys.path.append(str(Path(__file__).parents[1]))
from tests.evaluation.coverage import EVENTS, KINDS, fixed_policy, learning_policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=500, help="of each kind, for the fixed policy")
    parser.add_argument("--learner-logs", type=int, default=200, help="of each kind, for hLinUCB")
    parser.add_argument("--events", type=int, default=EVENTS, help="in each log")
    options = parser.parse_args()
    for title, study, logs in (
        ("A fixed policy", fixed_policy, options.logs),
        ("hLinUCB", learning_policy, options.learner_logs),
    ):
        results = pd.concat({kind: study(kind, logs, options.events) for kind in KINDS})
        print(f"{title}: {logs} synthetic logs of each kind, {options.events:,} events each, in percent")
        print(results.to_string(float_format="{:.2f}".format, na_rep="-"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
