import pytest

from banditlib.core.columns import TABLES
from banditlib.core.notices import Code
from banditlib.evaluation.findings import NOTICES
from banditlib.policies.registry import built_in_policies
from banditlib.reporting import keys
from tests.manual.reference import PAGES, PLACE, SECTIONS, current


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_is_current(page):
    assert page.read_text(encoding="utf-8") == current(page), "run `make docs`"


def test_all_that_the_code_describes_has_a_place():
    places = [place for page in PAGES for place in PLACE.finditer(page.read_text(encoding="utf-8"))]
    placed = {(place["kind"], place["name"].partition(" less ")[0]) for place in places}

    expected = {("settings", name) for name in (*SECTIONS, "results", "resumable")}
    expected |= {("policy", name) for name, policy in built_in_policies().items() if policy.model_fields}
    expected |= {("columns", name) for name in TABLES}
    expected |= {("keys", name) for name in vars(keys) if name.isupper()}
    assert {*expected, ("findings", "")} - placed == set()


def test_each_notice_has_its_wording():
    assert NOTICES.keys() == set(Code) - {Code.AB_DECISIONS, Code.FLAWED_CHOICES}  # These feed other figures.
