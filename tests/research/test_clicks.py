import gzip
import shutil

import pytest

from banditlib.core.errors import BanditError
from banditlib.research.generator import generate
from tests.research.trials import run_in_process, summary_of
from tests.worlds import DATA

FILE = {
    "dataset": "yahoo",
    "seed": 3,
    "clusters": 8,
    "data": {"days": 3, "events_per_day": 20_000},
    "policies": {"linucb": {}, "random": {}},
}
REAL_NAME = "ydata-fp-td-clicks-v1_0.20090501"


def test_files_give_the_results_of_the_log_that_they_were_generated_from(tmp_path):
    first, *_ = generate(tmp_path, 60_000, days=3, seed=3)
    first.with_suffix("").write_bytes(gzip.decompress(first.read_bytes()))
    (tmp_path / "README.txt").write_text("Not a log.")

    in_memory, from_files = summary_of(FILE), summary_of(FILE, tmp_path)

    assert from_files["events"] == in_memory["events"] == 60_000
    for name, policy in from_files["policies"].items():
        assert policy["ctr_ratio"] == pytest.approx(in_memory["policies"][name]["ctr_ratio"])
        assert "true_ctr_ratio" not in policy
    assert in_memory["policies"]["random"]["true_ctr_ratio"] == pytest.approx(1, abs=0.03)
    assert in_memory["source"].startswith("synthetic") and from_files["source"].startswith("synthetic")


def test_training_days_are_not_judged_and_only_pretraining_sees_them():
    file = FILE | {"pretrain_days": [0, 2], "policies": {"ucb1": {"alpha": 0.05}}}
    overrides = {"data.training_days": 2, "data.events_per_day": 50_000, "data.quality": 1}

    _, results, curves = run_in_process(file, overrides=overrides)

    assert set(results["events"].to_pylist()) == {50_000}
    assert curves["x"].to_pylist() == [2.125, 2.375, 2.625, 2.875] * 2
    cold, warm = curves["value"].to_pylist()[::4]
    assert warm > 1.1 * cold


def test_a_file_in_r6as_name_is_labelled_real_and_may_have_a_few_bad_lines(tmp_path):
    shutil.copy(DATA / "r6a-bad-lines.txt", tmp_path / REAL_NAME)

    summary = summary_of(FILE, tmp_path)

    assert (summary["source"], summary["events"]) == ("Yahoo R6A", 300)
    with pytest.raises(BanditError, match=rf"{REAL_NAME} has 2 bad lines.*from line 21"):
        summary_of(FILE | {"max_reject_share": 0}, tmp_path)
    with pytest.raises(BanditError, match=r"the log has 1 day\(s\), and this study needs more than 2"):
        summary_of(FILE, tmp_path, overrides={"data.training_days": 2})


@pytest.mark.parametrize(("name", "cause"), [("notes.txt", "no daily click files"), (REAL_NAME, "no line in R6A")])
def test_a_folder_without_clicks_is_an_error_that_says_where_to_get_them(tmp_path, name, cause):
    (tmp_path / name).write_text("Something else.\n")

    with pytest.raises(BanditError, match=rf"{cause}.*ydata-fp-td-clicks.*webscope"):
        summary_of(FILE, tmp_path)
