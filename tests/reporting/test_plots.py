from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.dates import date2num

import banditlib
from banditlib import BanditError, open_run
from banditlib.reporting import plots
from tests.reporting.edits import change

ODD_IDS = ("<script>x</script>", "$\\frac{$", "007 & 日本語")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text.append(data)


def test_plots_show_the_figures_of_the_report(swept):
    run = open_run(swept)
    summary = banditlib.report(run)
    ratios = {label: result["ctr_ratio"] for label, result in summary["policies"].items()}

    single = ("(best single item)", summary["single_item"]["ctr_ratio"])
    (axes,) = plots.ranking(summary).axes
    shown = zip((label.get_text() for label in axes.get_yticklabels()), axes.lines[0].get_xdata(), strict=True)
    assert list(shown) == [*sorted(ratios.items(), key=lambda entry: -entry[1]), single]

    line = plots.ctr_over_time(run, ["random"]).axes[0].lines[0]
    assert line.get_xydata()[-1] == pytest.approx([date2num(run.progress["last_time"].max()), ratios["random"]])

    points = summary["sweep"]["groups"]["hlinucb"]["points"]
    for axes, part in zip(plots.sweep(summary).axes, ("early", "rest"), strict=True):
        assert axes.images[0].get_array()[0, 1] == points["hlinucb[alpha_item=0.2,alpha_user=0.1]"][part]["ctr_ratio"]

    policy = plots.policies_with_hidden_features(run)[0]
    hidden = np.stack(run.item_state.query("policy == @policy and updates > 0")["hidden"])
    dots = plots.hidden_features(run, policy).axes[0].collections[0].get_offsets()
    assert list(np.linalg.norm(dots, axis=0)) == pytest.approx(np.linalg.svd(hidden - hidden.mean(axis=0))[1][:2])


def test_the_map_names_items_in_the_order_given_and_no_label_covers_another(swept):
    run = open_run(swept)
    learnt = run.item_state.query("updates > 0")["item_id"].unique()
    names = {"no such item": "Nobody"} | {id_: f"A rather long name for {id_}" for id_ in learnt}

    figure = plots.hidden_features(run, names=names)

    figure.draw_without_rendering()
    labels = figure.axes[0].texts
    boxes = [label.get_window_extent() for label in labels]
    assert 5 < len(labels) < len(learnt)
    assert labels[0].get_text() == names[learnt[0]]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)


def test_a_wrong_name_suggests_the_right_one(swept):
    with pytest.raises(BanditError, match="did you mean 'random'"):
        plots.ctr_over_time(open_run(swept), ["randm"])
    with pytest.raises(BanditError, match="no policy with hidden features 'random'"):
        plots.hidden_features(open_run(swept), "random")
    with pytest.raises(BanditError, match="no sweep"):
        plots.sweep(banditlib.report(swept) | {"sweep": None})


def test_page_is_offline_reproducible_and_keeps_ids_as_text(copy, tmp_path):
    for table, column in (("item_state", "item_id"), ("user_state", "user_id")):
        change(copy, table, column, lambda id_: f"{id_} {' '.join(ODD_IDS)}")
    for name in ("first.html", "second.html"):
        banditlib.report(copy, html=tmp_path / name)
    assert (tmp_path / "first.html").read_bytes() == (tmp_path / "second.html").read_bytes()

    page = Page(tmp_path / "first.html")
    assert page.tags.count("svg") == sum(text.endswith("(synthetic log)") for text in page.text) == 4
    assert not {"script", "link", "iframe"} & set(page.tags)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    # Ten users are in a table, and as many of twelve items as fit are in a plot.
    assert 10 < sum(text.endswith(" ".join(ODD_IDS)) for text in page.text) <= 10 + 12
