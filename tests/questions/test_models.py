"""Fixed policies that are given as a function or an estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import banditlib
from tests.questions.reference import figures, finding, report_of


def by_age(rows):
    """The young like low numbers, and the old high ones."""
    return (rows["age"] - 2.5) * rows["item_id"].str[-1].astype(int)


def model(given):
    return {"mine": {"type": "fixed", "model": given}}


def expected_ctr(log, score):
    pairs = log.drop(columns="item_id").assign(item_id=log["candidates"].str.split("|")).explode("item_id")
    pairs = pairs.reset_index().assign(score=lambda pairs: score(pairs))
    chosen = pairs.loc[pairs.groupby("index")["score"].idxmax(), "item_id"].to_numpy()
    return pytest.approx(figures(log, (log["item_id"] == chosen) / log["propensity"])["ctr"])


@pytest.mark.parametrize("given", [by_age, f"{__name__}:by_age", lambda rows: by_age(rows).sort_values()])
def test_a_function_scores_each_event_and_candidate(shop_log, given):
    assert report_of(shop_log, policies=model(given))["policies"]["mine"]["ctr"] == expected_ctr(shop_log, by_age)


@pytest.mark.parametrize("learner", [LogisticRegression(), Ridge()], ids=["classifier", "regressor"])
def test_an_estimator_gets_the_columns_that_it_was_fitted_on(shop_log, learner, tmp_path):
    """The items are numbers, as pandas reads them from the file, and an encoder would not know them as text."""
    shop_log.replace("sku-", "", regex=True).to_csv(tmp_path / "log.csv", index=False)
    log = pd.read_csv(tmp_path / "log.csv")
    inputs = ["device", "item_id", "age"]
    encoder = make_column_transformer((OneHotEncoder(), ["device", "item_id"]), remainder="passthrough")
    fitted = make_pipeline(encoder, learner).fit(log[inputs], log["reward"])

    run = banditlib.replay(tmp_path / "log.csv", config={"policies": model(fitted)}, engine="embedded")

    def score(pairs):
        rows = pairs[inputs].astype({"item_id": int})
        return fitted.predict_proba(rows)[:, 1] if hasattr(fitted, "predict_proba") else fitted.predict(rows)

    assert banditlib.report(run)["policies"]["mine"]["ctr"] == expected_ctr(log.astype({"item_id": str}), score)


@pytest.mark.parametrize("source", ["frame", "parquet", "csv", "german csv"])
def test_the_frame_has_the_types_that_pandas_gives_and_no_outcome(shop_log, source, tmp_path):
    log = shop_log[:300].assign(postcode="01234", member=True, weight=1.25, note=None, taste=[[0.5, 2.0]] * 300)
    log.loc[0, ["weight", "note"]] = np.nan, "first"
    given = {"frame": log, "parquet": tmp_path / "log.parquet"}.get(source, tmp_path / "log.csv")
    log.to_parquet(tmp_path / "log.parquet")
    log.to_csv(tmp_path / "log.csv", index=False, **({"sep": ";", "decimal": ","} if "german" in source else {}))
    frames = []

    def remember(rows):
        frames.append(rows.copy())
        return by_age(rows)

    report_of(given, policies=model(remember), table={"outcomes": "revenue"})

    rows = frames[0]
    assert set(rows) == set(log) - {"reward", "revenue", "propensity", "candidates"}
    assert rows["item_id"][:6].tolist() == sorted(log["candidates"][0].split("|"))
    assert rows["timestamp"][0] == log["timestamp"][0].tz_localize("UTC")
    assert rows[["age", "member", "weight", "device"]].dtypes.tolist() == [np.int64, bool, np.float64, object]
    assert rows["postcode"][0] == (1234 if "csv" in source else "01234")
    assert rows.loc[[0, 6], ["weight", "note"]].fillna("none").to_numpy().tolist() == [
        ["none", "first"],
        [1.25, "none"],
    ]
    assert rows["taste"][0].tolist() == [0.5, 2.0]


def test_nan_scores_and_unreadable_inputs_are_reported_with_their_rows(shop_log, tmp_path):
    log = shop_log.assign(age=shop_log["age"].astype(object))
    log.loc[7, "age"], log.loc[11_000, "age"] = None, "unknown"
    log[:6_000].to_csv(tmp_path / "1.csv", index=False)
    log[6_000:].to_csv(tmp_path / "2.csv", index=False)
    message = finding(report_of(tmp_path, policies=model(by_age)), "faulty_choices")
    assert "a score is NaN or not a number (once: line 9 of 1.csv)" in message
    assert "has something else (once: line 5002 of 2.csv)" in message


def test_a_run_is_not_resumed_with_another_model(shop_log, tmp_path):
    report_of(shop_log[:6_000], tmp_path, policies=model(by_age))
    resumed = report_of([shop_log[:6_000], shop_log[6_000:]], tmp_path, policies=model(lambda rows: 2 * by_age(rows)))
    assert resumed["policies"]["mine"]["ctr"] == expected_ctr(shop_log, by_age)
    with pytest.raises(banditlib.BanditError, match="started with another model for mine"):
        report_of(shop_log[:6_000], tmp_path, policies=model(lambda rows: -by_age(rows)))


def test_a_model_that_cannot_tell_the_candidates_apart_earns_a_finding(shop_log):
    assert "all candidates the same score" in finding(
        report_of(shop_log, policies=model(lambda rows: rows["age"])), "equal_scores"
    )
    assert finding(report_of(shop_log, policies=model(by_age)), "equal_scores") is None


def fitted_on(*names):
    return Ridge().fit(pd.DataFrame(np.eye(len(names)), columns=names), range(len(names)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda rows: rows["agee"], "failed with KeyError: 'agee'.* the columns item_id, user_id, timestamp, age, "),
        (lambda rows, candidates: 0, "It is called with one pandas frame"),
        (lambda rows: [1.0], r"one score for each of the frame's 12,000 rows, and returned the shape \(1,\)"),
        (lambda rows: rows["item_id"], "must return numbers"),
        ("no_such_module:model", "cannot load the model 'no_such_module:model'"),
        ("model.pkl", "must be a function, a fitted estimator, or the name of either"),
        ([by_age, len], "give each model a policy of its own"),
        (fitted_on("age", "reward", "item_id"), "fitted on 'reward', which is not known before the item is chosen"),
        (fitted_on("age", "height"), "not fitted on 'item_id'"),
    ],
)
def test_a_bad_model_names_its_cause(shop_log, given, message):
    with pytest.raises(banditlib.BanditError, match=message):
        report_of(shop_log, policies=model(given))
