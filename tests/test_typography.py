import pytest

from kenroute.markup.typography import lowered, note_mark, raised, struck
from kenroute.retrievers.terms import search_terms


@pytest.mark.parametrize(
    "mark, text, spelt",
    [
        (raised, "6", "⁶"),
        (raised, "−3 ", "⁻³ "),
        (raised, "0.5", "^(0.5)"),
        (raised, "st", "st"),
        (raised, " ", " "),
        (lowered, "2", "₂"),
        (lowered, "max", "_(max)"),
        (struck, " $40 ", " [struck out: $40] "),
        (struck, "No pets. No fires.", "[struck out: No pets.] [struck out: No fires.]"),
        (note_mark, "[2]", "[2]"),
    ],
)
def test_spelling(mark, text, spelt):
    assert mark(text) == spelt


def test_keyword_search_keeps_an_exponent_apart():
    assert search_terms("10⁶ cycles") == search_terms("10^6 cycles") != search_terms("106 cycles")
    assert search_terms("H₂O in m²") == search_terms("H2O in m2")
