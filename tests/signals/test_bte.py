import numpy as np
import pytest
from pytest import approx

from examples.bte_features import features
from kenroute.errors import SignalError
from kenroute.signals.studied.bte import window


@pytest.mark.parametrize(
    ("depth", "first", "last"),
    [(1, 0, 0), (12, 4, 6), (16, 6, 9), (24, 9, 14), (28, 10, 16), (30, 11, 18), (32, 12, 19), (36, 13, 21)],
)
def test_the_window_is_the_middle_quarter(depth, first, last):
    assert window(depth) == range(first, last + 1)


@pytest.mark.parametrize("chosen", [(0, 32), (5, 4)])
def test_a_window_must_fit_the_model(chosen):
    assert window(32, (0, 31)) == range(32)
    with pytest.raises(SignalError, match="from 0 to 31"):
        window(32, chosen)


def test_feature_sets_have_the_published_sizes():
    energies = np.random.default_rng(0).random((7, 32))
    assert [len(features(energies, name)) for name in ("mean", "spread", "position", "dynamics")] == [32, 160, 288, 352]
    assert features(energies, "shape") == approx(energies.mean(0) / energies.mean(0).sum())


def test_features_of_one_layer():
    expected = [2.5, 1.25**0.5, 1.3, 2.5, 3.7, 1, 2, 3, 4, 0.25, 4]
    assert features(np.array([[1.0], [2], [3], [4]])) == approx(expected)


def test_features_of_one_token_are_defined():
    assert features(np.array([[0.3]])) == approx([0.3, 0, *[0.3] * 7, 0, 0.3])
