import pytest

from kenroute import Router
from kenroute.policies.loading import load_policy, locate, presets
from kenroute.policies.thresholds import borrowed_thresholds
from tests.support.commands import kenroute

SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct, revision: a10cc1512eabd3dde888204e902eca88bddb4951"


@pytest.fixture
def cascade(tmp_path):
    def edited(*changes):
        text = locate("cascade").read_text()
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "policy.yaml").write_text(text)
        return tmp_path / "policy.yaml"

    return edited


@pytest.mark.parametrize("name", presets())
def test_a_ready_policy_borrows_nothing(name):
    assert borrowed_thresholds(load_policy(name)) == []


def test_check_says_that_the_thresholds_belong_to_another_model(cascade):
    done = kenroute("check", cascade((SMALL, "ibm-granite/granite-4.0-350m")))
    (warning,) = done.err.splitlines()
    assert done.code == 0 and "route 'direct'" in warning and "internal_confidence and glu" in warning
    assert "SmolLM2-360M-Instruct, now ibm-granite/granite-4.0-350m" in warning


def test_another_prompt_counts_for_the_signals_that_read_it(cascade):
    warnings = borrowed_thresholds(load_policy(cascade(("Give only the answer, in a few words.", "Explain."))))
    assert len(warnings) == 2 and all("on glu that was fitted for another prompt" in one for one in warnings)


def test_thresholds_of_your_own_draw_no_warning(cascade):
    own = cascade((SMALL, "ibm-granite/granite-4.0-350m"), ("0.796", "0.5"), ("-0.085", "-0.3"))
    assert borrowed_thresholds(load_policy(own)) == []


def test_results_carry_the_warning(cascade, tiny):
    assert "fitted for another model" in Router(cascade((SMALL, tiny()))).decide("Hi").warnings[0]
