import subprocess
import sys

import numpy as np
import pytest

from kenroute.errors import InputError
from kenroute.fitting.boosting import fit_booster, fit_trees, trees_of
from kenroute.signals.trees import Trees


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    x = random.standard_normal((600, 4)).astype(np.float32)
    x[:, 3] = x[:, 3].round()  # ties, and zeros
    return x, x[:, 0] + x[:, 3] + random.standard_normal(600) > 0


@pytest.mark.parametrize("rows", [400, 12])  # 12 rows allow no split
def test_arrays_predict_what_lightgbm_does(data, rows):
    x, y = data
    booster = fit_booster(x[:rows], y[:rows])
    trees = Trees(**vars(trees_of(booster)))
    assert trees.predict(x) == pytest.approx(booster.predict(x), abs=1e-12)
    assert trees.predict(x[0]) == trees.predict(x)[0]


def test_trees_learn_and_repeat(data):
    x, y = data
    first, second = (fit_trees(x[:400], y[:400]).predict(x[400:]) for _ in range(2))
    assert (first == second).all()
    assert ((first > 0.5) == y[400:]).mean() > 0.7


def test_one_label_is_refused(data):
    with pytest.raises(InputError, match="both right and wrong"):
        fit_trees(data[0], np.ones(600))


def test_a_cycle_is_refused(data):
    arrays = vars(fit_trees(*data))
    arrays["left"][1] = 0
    with pytest.raises(ValueError, match="wrongly linked"):
        Trees(**arrays)


def test_serving_needs_no_lightgbm(data, tmp_path):
    np.savez(tmp_path / "trees.npz", **vars(fit_trees(*data)))
    program = (
        "import sys, numpy; sys.modules['lightgbm'] = None; from kenroute.signals.trees import Trees;"
        "assert Trees(**numpy.load(sys.argv[1])).predict(numpy.ones(4)) > 0.5"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "trees.npz"], check=True)
