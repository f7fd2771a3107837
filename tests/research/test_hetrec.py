import numpy as np
import pytest

from banditlib.core.errors import BanditError
from banditlib.research.hetrec import DELICIOUS, LASTFM, Delicious, read_likes
from tests.research.trials import REPOSITORY, summary_of

LASTFM_FOLDER = REPOSITORY.parent / "shared" / "data" / "lastfm"
USERS, URLS, LIKES = 40, 200, 30


@pytest.fixture
def delicious(tmp_path):
    """Made-up files in Delicious's format, with CRLF and gaps in the ids. Users bookmark within one of four topics."""
    rng = np.random.default_rng(0)
    tagged = ["userID\tbookmarkID\ttagID\tday\tmonth\tyear\thour\tminute\tsecond"]
    for user in range(USERS):
        for url in rng.choice(np.arange(user % 4, URLS, 4), LIKES, replace=False):
            tagged += [f"{8 + 3 * user}\t{7 * url}\t{tag}\t8\t11\t2010\t23\t29\t22" for tag in (1, 2)]
    tags = ["bookmarkID\ttagID\ttagWeight", "999999\t5\t1"]
    for url in range(1, URLS):  # The first has no tags.
        tags += [f"{7 * url}\t{url % 4}\t50", f"{7 * url}\t{rng.integers(10, 50)}\t3"]
    folder = tmp_path / "delicious"
    folder.mkdir()
    (folder / DELICIOUS.likes_file).write_bytes("\r\n".join(tagged).encode())
    (folder / DELICIOUS.tags_file).write_bytes("\r\n".join(tags).encode())
    return folder


def test_a_bookmark_counts_once_and_its_features_follow_its_tags(delicious):
    likes = read_likes(DELICIOUS, delicious.parent)

    assert (len(likes.user), likes.user.max(), likes.features.shape) == (USERS * LIKES, USERS - 1, (URLS, 25))
    same_topic, other_topic = (
        np.linalg.norm(likes.features[1:-4] - likes.features[1 + gap :][: URLS - 5], axis=1) for gap in (4, 1)
    )
    assert same_topic.max() < other_topic.min()


def test_a_pool_has_one_liked_item_in_any_place_and_no_repeats(delicious):
    likes = read_likes(DELICIOUS, delicious)
    liked = np.zeros((USERS, URLS), bool)
    liked[likes.user, likes.item] = True

    pools = Delicious().draw_pools(likes, np.arange(len(likes.user)), np.arange(URLS), np.random.default_rng(1))

    hits = liked[likes.user[:, None], pools]
    np.testing.assert_array_equal(pools[hits], likes.item)
    assert (np.diff(np.sort(pools)) > 0).all()
    assert hits.sum(axis=0).min() > 25


@pytest.mark.long
def test_both_protocols_on_delicious(delicious):
    file = {"dataset": "delicious", "seed": [0, 1, 2], "shards": 1, "policies": {"linucb": {}, "ucb1": {}}}

    summary = summary_of(file | {"studies": {"warm": {"data": {"protocol": "warm-start"}}}}, delicious)

    linucb, ucb1 = summary["policies"].values()
    assert (summary["events"], summary["source"]) == (USERS * LIKES, "Delicious (HetRec 2011)")
    assert linucb["reward_ratio"] > 5
    assert ucb1["reward_ratio"] == pytest.approx(1, abs=0.4)
    assert ucb1["active_users_behind"] > 0.9 > 0.1 > ucb1["active_users_ahead"]
    # LinUCB shares nothing between users, so what other users met changes none of its choices.
    gain = summary["studies"]["warm"]["policies"]["linucb"]
    assert (gain["warm_start_gain"], gain["low"], gain["high"]) == (0, 0, 0)


@pytest.mark.parametrize("name", [DELICIOUS.likes_file, DELICIOUS.tags_file])
@pytest.mark.parametrize(
    "content", [None, b"", b"<html>\xff</html>", b"userID\tbookmarkID\ttagID\ttagWeight\n1\tx\t1\t1\n"], ids=repr
)
def test_a_missing_or_malformed_file_is_named_with_its_source(delicious, name, content):
    (delicious / name).unlink()
    if content is not None:
        (delicious / name).write_bytes(content)

    with pytest.raises(BanditError, match=rf"{name}.*hetrec2011-delicious-2k.zip from https://grouplens.org"):
        read_likes(DELICIOUS, delicious)


def test_no_folder_and_too_few_items_are_errors(delicious):
    with pytest.raises(BanditError, match=r"needs user_artists\.dat; unzip"):
        read_likes(LASTFM, None)
    with pytest.raises(BanditError, match="too few users or items for pools of 190"):
        summary_of({"dataset": "delicious", "data": {"pool_size": 190}}, delicious)


@pytest.mark.skipif(not LASTFM_FOLDER.is_dir(), reason="the LastFM files are not on this machine")
def test_the_real_lastfm_files_have_their_published_counts():
    likes = read_likes(LASTFM, LASTFM_FOLDER)

    assert (len(likes.user), likes.user.max() + 1, likes.features.shape) == (92_834, 1_892, (17_632, 25))
