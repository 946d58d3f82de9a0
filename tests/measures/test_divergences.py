import math

import numpy as np
from pytest import approx

from kenroute.measures.inside.capture import kl_maps
from kenroute.measures.inside.studied import js_steps


def steps(*distributions):
    return js_steps(np.log(np.maximum(distributions, 1e-300)))


def test_jensen_shannon():
    assert steps([0.5, 0.5], [0.9, 0.1], [0.5, 0.5]) == approx([0.101749] * 2, abs=1e-6)
    assert steps([1, 0], [0, 1]) == approx([math.log(2)])
    assert steps([0.5, 0.3, 0.15, 0.05], [0.6, 0.2, 0.05, 0.15]) == approx([0.033472], abs=1e-6)
    assert steps([50, 50], [0.9, 0.1]) == approx([0.101749], abs=1e-6)  # a constant added to one layer's logits


def test_only_the_roots_obey_the_triangle_inequality():
    path, (direct,) = steps([0.9, 0.1], [0.5, 0.5], [0.1, 0.9]), steps([0.9, 0.1], [0.1, 0.9])
    assert (path.sum(), direct) == approx((0.203498, 0.368064), abs=1e-6)
    assert (np.sqrt(path).sum(), direct**0.5) == approx((0.637963, 0.606683), abs=1e-6)


def test_a_small_change_of_logits():
    p = np.array([0.5, 0.3, 0.2])
    assert steps(p.tolist(), (p * np.exp([0.01, 0, -0.01])).tolist()) == approx([7.6076e-6], rel=1e-4)


def test_kl_map():
    maps = kl_maps(np.array([[[0, 0], [math.log(3), 0], [0, math.log(9)]]]), (1, 2))
    expected = [[0, 0.143841, 0.510826], [0.130812, 0, 1.190944], [0.368064, 0.951350, 0]]
    assert maps[0] == approx(np.array(expected), abs=1e-6)
    assert maps[1, 0, 1] == approx(0.037252, abs=1e-6)


def test_kl_map_invariances():
    states = np.random.default_rng(0).normal(size=(20, 4, 8))
    maps = kl_maps(states, (1,))
    assert (maps >= 0).all() and not maps[0].diagonal().any()
    assert kl_maps(states + np.arange(4.0)[:, None], (1,)) == approx(maps, abs=1e-5)
    assert kl_maps(np.flip(states, 2), (1,)) == approx(maps, abs=1e-5)
    assert kl_maps(states * 4, (4,)) == approx(maps, abs=1e-5)
    assert np.mean([kl_maps(token[None], (1,)) for token in states], axis=0) == approx(maps, abs=1e-5)


def test_outliers_are_not_clamped():
    assert kl_maps(np.array([[[3e4, 0], [0, 3e4]]], np.float16), (1,))[0, 0, 1] == approx(3e4)
