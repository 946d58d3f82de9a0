import math

import numpy as np
import pytest
from pytest import approx

from kenroute.records import Citation
from kenroute.signals import evidence as e
from kenroute.signals.registry import raw_signal
from kenroute.signals.studied.baselines import token_reliability


def value(name, evidence, **options):
    signal = raw_signal(name)
    return signal.compute(evidence, signal.options(**options))


def test_mean_logprob():
    logprobs = np.log([0.9, 0.5, 0.8])
    assert value("mean_logprob", e.AnswerLogprobs(logprobs)) == approx(-0.340550, abs=1e-6)
    assert value("mean_logprob", e.AnswerLogprobs(np.tile(logprobs, 2))) == approx(-0.340550, abs=1e-6)
    assert value("mean_logprob", e.AnswerLogprobs(np.zeros(3))) == 0


def test_p_true_is_renormalised_and_sums_spellings():
    assert value("p_true", e.TrueFalseLogits(np.array([2.0]), np.array([1.0]))) == approx(0.731059, abs=1e-6)
    assert value("p_true", e.TrueFalseLogits(np.zeros(3), np.zeros(1))) == approx(0.75)
    assert value("p_true", e.TrueFalseLogits(np.array([-1e4]), np.array([1e4]))) == 0


def test_logtoku():
    logits = np.array([[3.0, 1], [1, 1], [10, 10]])
    assert token_reliability(logits) == approx([-0.152778, -0.25, -0.060797], abs=1e-6)
    assert value("logtoku", e.AnswerLogits(logits), worst_tokens=2) == approx(-(0.25 + 0.152778) / 2, abs=1e-6)
    assert value("logtoku", e.AnswerLogits(np.array([[3.0, 1, 1]])), top_k=2) == approx(-0.152778, abs=1e-6)


def test_logtoku_takes_negative_logits_as_no_evidence():
    assert token_reliability(np.array([[-1.0, -2, -3]])) == approx([-math.log(3)])
    assert token_reliability(np.array([[3.0, -7]])) == approx(token_reliability(np.array([[3.0, 0]])))


def test_rauq():
    answer = e.AnswerAttention(np.log([0.9, 0.5, 0.8]), np.array([[[0.1, 0.7], [0.6, 0.3]]]))
    assert value("rauq", answer) == approx(0.660793, abs=1e-6)
    assert value("rauq", answer, alpha=1) == approx(0.340550, abs=1e-6)
    assert value("rauq", e.AnswerAttention(np.log([0.9]), np.zeros((3, 2, 0)))) == approx(-math.log(0.9))


@pytest.mark.parametrize(("layer", "counts"), [(1, False), (2, True), (4, True), (5, False)])
def test_rauq_takes_the_worst_of_the_middle_layers(layer, counts):
    previous = np.ones((6, 1, 2))
    previous[layer] = [0.6, 0.3]
    assert (value("rauq", e.AnswerAttention(np.log([0.9, 0.5, 0.8]), previous)) == approx(0.660793, abs=1e-6)) == counts


@pytest.mark.parametrize(
    ("name", "expected", "if_empty"),
    [
        ("query_surprisal", 21, 0),
        ("query_max_surprisal", 6, 0),
        ("query_min_k_logprob", -4, 0),
        ("query_perplexity", math.exp(3.5), 1),
    ],
)
def test_query_baselines(name, expected, if_empty):
    assert value(name, e.QueryTokens(-np.array([3.0, 1, 6, 2, 5, 4]))) == approx(expected)
    assert value(name, e.QueryTokens(np.zeros(0))) == if_empty


def test_attention_weighted_surprisal():
    assert value("query_attention_surprisal", e.QueryAttention(np.array([-1.0, -5]), np.array([0.3, 0.1]))) == approx(2)
    assert value("query_attention_surprisal", e.QueryAttention(np.zeros(0), np.zeros(0))) == 0


# Equal logits of 19 give AU = log2(k) and EU = 1/20; with one step, S is not scaled.
FLAT = e.AnswerGeometry(np.full((1, 8), 19.0), np.array([0.5, 1.5]))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("glu", {}, 2 * -3 / 20),
        ("glu", {"layers": "max"}, 2.5 * -3 / 20),
        ("glu", {"local": "aleatoric"}, 2 * -3),
        ("glu", {"shrink_k": True}, 2 * -2 / 20),
        ("glu_additive", {}, 1 - 3 / 20),
    ],
)
def test_ablations_of_glu(name, options, expected):
    assert value(name, FLAT, top_k=8, **options) == approx(expected)


def test_glu_without_length_normalisation():
    longer = e.AnswerGeometry(np.full((3, 8), 19.0), FLAT.layer_entropies)
    assert value("glu", longer, length_normalised=False) == approx(2 * -3 / 20)
    assert value("glu", longer) == approx((1 + 1 / (1 + math.log(3))) * -3 / 20)


def test_passage_support_needs_every_sentence_and_relevance():
    cited = tuple(Citation("a", 0, 1, True, support) for support in (0.9, 0.8))
    assert value("passage_support", e.Support(cited, 0.5)) == approx(0.36)
    assert value("passage_support", e.Support(())) == 0
