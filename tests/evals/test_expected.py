import pytest

from agency.evals._expected import Expected


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        ("billing", " Billing.\n"),
        ("New York", "new  york"),
        ("café", "cafe\u0301"),
        ("3", "3.0"),
        (3.0, "3."),
        ("0.5", ".50"),
        ("1000", 1e3),
        ("TRUE", True),
        (0, "0"),
        ("billing", {"Team": "billing", "why": "money"}),
        ("billing", {"only": "billing"}),
        ('{"a": 1, "b": ["x"]}', {"b": ["X"], "a": 1.0}),
        (["a", 2], '["a", 2.0]'),
    ],
)
def test_an_answer_that_matches(cell, answer):
    assert Expected("team", None)({"TEAM": cell}, answer).value == 1


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        ("billing", "not billing"),
        ("billing", "billing?"),
        ("billing", "billing..."),
        ("billing", ""),
        (".", ""),
        ("5", ".5"),
        ("5", "-5"),
        ("120", "120!"),
        ("007", "7"),
        ("1", True),
        ("1.234", "1,234"),
        ("12345678901234567890", "12345678901234567891"),
        ("billing", {"team": "shipping", "why": "billing"}),
        (["a", "b"], ["b", "a"]),
        (["a"], ["a", "b"]),
        ({"a": 1}, {"a": 1, "b": 2}),
    ],
)
def test_an_answer_that_does_not_match(cell, answer):
    assert Expected("team", None)({"team": cell}, answer).value == 0
