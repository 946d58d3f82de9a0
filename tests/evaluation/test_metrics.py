import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from kenroute.evaluation.fitting.statistics import Bootstrap, auroc, gap_recovered, interval, prr, quality
from kenroute.fitting import regression
from kenroute.fitting.regression import Groups, RidgeProbe, fit_logistic


def test_auroc_matches_scikit_learn_and_its_interval_covers():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(300):
        correct = rng.random(200) < 0.3
        scores = rng.normal(size=200) + correct
        found = auroc(scores, correct, np.arange(200))
        covered += found["low"] <= 0.76025 <= found["high"]  # the normal distribution at 1 / sqrt(2)
    assert 0.92 <= covered / 300 <= 0.98
    tied = scores.round()
    assert auroc(tied, correct, np.arange(200))["value"] == pytest.approx(roc_auc_score(correct, tied))


def test_repeats_do_not_narrow_an_interval():
    rng = np.random.default_rng(1)
    scores, correct, groups = rng.random(80), rng.random(80) < 0.5, np.arange(80)
    assert auroc(*(np.tile(x, 5) for x in (scores, correct, groups))) == pytest.approx(auroc(scores, correct, groups))
    once, often = (interval(Bootstrap(np.tile(groups, n)).means(np.tile(scores, n))) for n in (1, 5))
    assert often == pytest.approx(once, rel=1e-4)


def test_prr_ece_and_brier_by_hand():
    scores, correct = np.array([0.9, 0.8, 0.6, 0.3]), np.array([True, False, True, False])
    assert prr(scores, correct) == prr(np.exp(scores), correct) == pytest.approx(4 / 7)
    assert prr(np.ones(4), correct) == pytest.approx(0)
    found = quality(scores, correct, np.arange(4), probability=True)
    assert (found["ece"], found["brier"]) == pytest.approx((0.4, 0.225))
    same = quality(scores, np.ones(4, bool), np.arange(4), probability=False)
    assert (same["auroc"], same["prr"], same["ece"], same["beats_chance"]) == (None, None, None, False)


def test_apgr_and_cpt_by_hand():
    weak, strong, draws = np.arange(100) >= 20, np.ones(100, bool), Bootstrap(np.arange(100))
    best, blind = (gap_recovered(need, weak, strong, draws) for need in (-np.arange(100.0), np.zeros(100)))
    assert [figure["value"] for figure in best.values()] == pytest.approx([0.9, 0.1, 0.16])
    assert [figure["value"] for figure in blind.values()] == pytest.approx([0.5, 0.5, 0.8])
    assert gap_recovered(np.zeros(100), strong, weak, draws)["apgr"]["value"] is None


@pytest.mark.parametrize("width", [10, 90])
def test_a_probe_leaves_out_whole_groups(monkeypatch, width):
    monkeypatch.setattr(regression, "_RIDGES", np.array([1.0]))
    monkeypatch.setattr(regression, "_LEAST_EXPLAINED", -1)
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(40, width)), rng.normal(size=40)
    x, y, groups = x - x.mean(0), y - y.mean(), np.r_[np.arange(40), 0, 0, 1]
    weights, left_out = RidgeProbe(x[groups], Groups(groups)).fit(y[groups])

    def ridge(rows):
        return Ridge(width, fit_intercept=False).fit(x[rows], y[rows])

    assert weights == pytest.approx(ridge(np.arange(40)).coef_, abs=1e-4)
    assert left_out == pytest.approx([ridge(np.arange(40) != g).predict(x[[g]])[0] for g in groups], abs=1e-3)


def test_a_probe_with_nothing_to_learn_gives_away_no_grade():
    x, y = np.repeat(np.eye(2), 50, axis=0), np.arange(100) % 2.0
    assert not RidgeProbe(x, Groups(np.arange(100))).fit(y)[1].any()


def test_logistic_left_out_scores_are_those_of_refitting():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(300, 8))
    y, blocks = (rng.random(300) < 1 / (1 + np.exp(-2 * x[:, 0]))).astype(float), np.array([0] + [1] * 7)
    fit = fit_logistic(x, y, blocks, Groups(np.arange(300)))
    assert fit.weights[1] > 1.5 and np.abs(fit.weights[2:]).max() < 0.2  # only the block of noise is shrunk
    rows = np.arange(20)
    again = [fit_logistic(np.delete(x, i, 0), np.delete(y, i), blocks, Groups(np.arange(299))).weights for i in rows]
    truth, in_sample = [w[0] + x[i] @ w[1:] for i, w in enumerate(again)], fit.weights[0] + x[rows] @ fit.weights[1:]
    assert np.abs(fit.left_out[rows] - truth).mean() < 0.4 * np.abs(in_sample - truth).mean()
