import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from benchmarks.support.toy import (
    at_once,
    autoregressive,
    entropy,
    exact_autoregressive,
    exact_masked,
    letters,
    masked,
    run,
)
from kenroute.signals.encoders import TRUNC
from kenroute.signals.evidence import Samples
from kenroute.signals.studied.semantic import (
    SamplingOptions,
    Steering,
    control_slope,
    effective_size,
    estimate,
    settled,
)
from kenroute.signals.studied.steering import Meanings, Trajectory, rates, sample, tilted

P = np.array([0.5, 0.3, 0.2])


def samples(w, clusters, controls=None):
    clusters = np.reshape(clusters, (len(w), -1))
    return Samples(np.log(w), np.zeros(len(w)) if controls is None else controls, clusters, ())


def test_the_proposal():
    q = tilted(P, np.arange(3), np.array([0.9, 0.1, 0.4]), 2)
    assert q == approx([0.197662, 0.587417, 0.214921], abs=1e-6)
    assert approx([2.529566, 0.510711, 0.930575], abs=1e-6) == P / q
    assert tilted(P, np.arange(3), np.array([0.9, 0.1, 0.4]), 0) == approx(P)
    assert tilted(P, np.arange(3), np.full(3, 0.7), 2) == approx(P)


@given(st.lists(st.floats(0, 1), min_size=2, max_size=2), st.floats(0, 100))
def test_the_proposal_leaves_the_tail_alone(penalties, strength):
    q = tilted(P, np.arange(2), np.array(penalties), strength)
    assert q[2] == P[2] and q.sum() == approx(1) and (q > 0).all()


def test_tokens_follow_the_proposal_and_only_a_candidate_costs_nli_pairs():
    options, random, chosen = SamplingOptions(steering={"candidates": 2}), np.random.default_rng(0), []
    q = tilted(P, np.arange(2), np.array([0.9, 0.1]), 2)

    def nli(a, b):
        return [0.9, 0.1] if "0" in a + b else [0.1, 0.9]

    for _ in range(2000):
        path, asked = Trajectory(options, Meanings("?"), ["z"], 2, 0, random), []
        (token,) = run(path.choose(np.log(P), str), nli=nli, asked=asked)
        assert bool(asked) == (token != 2)
        assert path.log_weight == approx(np.log(P[token] / q[token]))
        chosen.append(token)
    assert np.bincount(chosen) / len(chosen) == approx(q, abs=0.03)


def test_weighted_entropy_and_control_variate():
    w, x = np.array([2, 1, 0.5, 0.5]), np.array([1.0, 2, 4, 5])
    drawn = samples(w, [0, 0, 1, 2], x - 2.2)
    assert estimate(drawn) == approx(0.735622, abs=1e-6)
    assert estimate(samples(np.ones(4), [0, 0, 1, 2])) == approx(1.039721, abs=1e-6)
    assert effective_size(drawn) == approx(2.909091, abs=1e-6)
    assert control_slope(w / 4, x, -np.log([0.75, 0.75, 0.125, 0.125])) == approx(0.504347, abs=1e-6)
    assert estimate(drawn, control_variate=True) == approx(0.773448, abs=1e-6)
    assert estimate(samples(w, [0, 0, 1, 2], x - w @ x / 4), control_variate=True) == approx(estimate(drawn))
    assert estimate(samples(w, [0, 0, 1, 2], x - 100), control_variate=True) == approx(math.log(4))


def test_mutual_information():
    cells = [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert estimate(samples([0.4, 0.1, 0.1, 0.4], cells)) == approx(0.192745, abs=1e-6)
    assert estimate(samples(np.outer([0.3, 0.7], [0.8, 0.2]).ravel(), cells)) == approx(0, abs=1e-12)
    assert estimate(samples([0.5, 0.5], [(0, 0), (1, 1)])) == approx(math.log(2))


def test_a_vanishing_weight_gives_no_nan():
    assert estimate(Samples(np.array([0.0, -2000]), np.zeros(2), np.array([[0], [1]]), ()), True) == approx(0)


def test_the_stopping_rule():
    assert settled([0, 0.6, 0.62, 0.63], 3)
    assert not settled([0, 0, 0], 3)
    assert not settled([0, 0.6, 0.62, 0.63], 2.9)
    assert not settled([0, 0.5, 0.62, 0.63], 4)


def test_default_rates():
    assert rates(Steering()) == (1, 0.5)
    assert rates(Steering(), can_steer=False) == rates(Steering(strength=0)) == (0, 0)
    assert rates(Steering(strength=0, token_rate=0.2)) == (0, 0.2)


@pytest.mark.parametrize(
    ("draw", "exact"),
    [(autoregressive, exact_autoregressive()), (masked(1), exact_masked(1)), (masked(2), exact_masked(2))],
    ids=["autoregressive", "masked", "masked in pairs"],
)
def test_the_weighted_estimate_converges_to_the_exact_entropy(draw, exact):
    # The earlier samples are held fixed: a set that came to hold every answer would steer nowhere.
    # The tilt is mild, since a strong one gives a few huge weights, and more noise than the bounds below allow.
    options, meanings, random = SamplingOptions(steering={"candidates": 2}), Meanings("?"), np.random.default_rng(0)
    paths = [Trajectory(options, meanings, ["a", "aaa"], 1.25, 0.1, random) for _ in range(3000)]
    texts = run(*(draw(path, None) for path in paths))
    clusters = [run(meanings.cluster(text))[0] for text in texts]
    w, controls = np.exp([path.log_weight for path in paths]), np.array([path.control for path in paths])

    assert sum(exact.values()) == approx(1)
    for values, mean in ((w, 1), (w * controls, 0)):
        assert values.mean() == approx(mean, abs=3 * values.std() / len(values) ** 0.5)
    for control_variate in (False, True):
        assert estimate(samples(w, clusters, controls), control_variate) == approx(entropy(exact), abs=0.06)
    commonest = np.array([letters(text) == {"a"} for text in texts])
    assert w @ commonest / w.sum() == approx(exact[letters("a")], abs=0.04)
    assert commonest.mean() < exact[letters("a")] - 0.1  # steered away from, and restored by the weights


@pytest.mark.parametrize(("draw", "exact"), [(autoregressive, exact_autoregressive()), (masked(1), exact_masked(1))])
def test_the_whole_sampler_nears_the_exact_entropy_as_samples_grow(draw, exact):
    def error(count):
        options = SamplingOptions(samples=count, early_stop=False)
        found = run(*(sample(draw, "?", options, seed) for seed in range(3)))
        return np.mean([abs(estimate(one) - entropy(exact)) for one in found])

    assert error(256) < 0.1 < error(4)


@pytest.mark.parametrize("draw", [autoregressive, masked(1)])
def test_steering_finds_more_clusters(draw):
    def clusters(strength):
        options = SamplingOptions(samples=4, early_stop=False, steering={"strength": strength})
        return np.mean([one.clusters.max() + 1 for one in run(*(sample(draw, "?", options, s) for s in range(80)))])

    assert clusters(5) > clusters(0) + 0.25


def test_plain_sampling_asks_only_for_clustering_and_weighs_all_alike():
    asked, options = [], SamplingOptions(early_stop=False, steering={"strength": 0})
    (drawn,) = run(sample(autoregressive, "?", options, 0), asked=asked)
    assert not drawn.log_weights.any() and len(drawn.texts) == 16
    assert all(text.startswith("? ") for pair in asked for text in pair) and len(asked) == len(set(asked))


def test_only_unfinished_texts_are_marked():
    asked = []
    run(
        autoregressive(Trajectory(SamplingOptions(), Meanings("?"), ["z"], 1, 0, np.random.default_rng(0)), None),
        asked=asked,
    )
    texts = {text for pair in asked for text in pair}
    assert {"a" + TRUNC, "b" + TRUNC, "a"} <= texts


@pytest.mark.parametrize(("similarity", "expected"), [(0.9, 1.3), (0.1, 0.9)])
def test_strength_follows_similarity(similarity, expected):
    path = Trajectory(SamplingOptions(), Meanings("?"), ["a"], 1.0, 0.5, np.random.default_rng(0))
    run(path.adapt("b"), nli=lambda a, b: [similarity, 1 - similarity])
    assert path.strength == approx(expected)
    run(*(path.adapt("b") for _ in range(30)), nli=lambda a, b: [similarity, 1 - similarity])
    assert path.strength == (5 if similarity > 0.3 else 0)


def scripted(texts, strengths):
    texts = iter(texts)

    def draw(path, first):
        strengths.append(path.strength)
        return at_once(next(texts))

    return draw


def test_the_starting_strength_follows_the_variance_of_the_estimates():
    options, calm, wild = SamplingOptions(samples=3, steering={"answer_rate": 2, "target_variance": 0.05}), [], []
    run(sample(scripted("aaa", calm), "?", options, 0), sample(scripted("abc", wild), "?", options, 0))
    assert calm == approx([1, 1, 0.9])
    assert wild == approx([1, 1, 1 + 2 * (math.log(2) ** 2 / 4 - 0.05)])


def test_sampling_stops_early_when_all_agree():
    (drawn,) = run(sample(scripted(itertools.repeat("a"), []), "?", SamplingOptions(), 0))
    assert len(drawn.texts) == 4 and estimate(drawn) == 0


def test_clusters_need_entailment_both_ways():
    meanings = Meanings("?")

    def one_way(a, b):
        return [0.9, 0.1] if letters(b) <= letters(a) else [0.1, 0.9]

    assert [run(meanings.cluster(text), nli=one_way)[0] for text in ("ab", "a", "ba", "abc", "aa")] == [0, 1, 0, 2, 1]


@pytest.mark.parametrize(("seconds", "expected"), [("abab", math.log(2)), ("aabb", 0)])
def test_information_is_high_where_the_second_answer_follows_the_first(seconds, expected):
    draw = scripted(itertools.chain(*zip("abab", seconds, strict=True)), [])
    (drawn,) = run(sample(draw, "?", SamplingOptions(samples=4), 0, turns=2))
    assert estimate(drawn) == approx(expected, abs=1e-12)
