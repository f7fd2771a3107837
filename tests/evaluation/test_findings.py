from banditlib.core.notices import Code, Notice
from banditlib.evaluation import findings


def test_every_code_has_a_wording_or_a_section_of_its_own():
    assert set(Code) - findings.NOTICES.keys() == {Code.AB_DECISIONS, Code.FLAWED_CHOICES}


def test_a_notice_of_a_later_release_is_still_named():
    notice = Notice("new_kind", "a.csv", 3)
    assert (findings.kind_of(notice).code, findings.subject_of(notice)) == ("other_notice", "new_kind a.csv")
