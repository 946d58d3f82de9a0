"""The sequential test, on made-up verdicts."""

import random

import pytest

from kenroute.learning.watch import MARGIN, USUAL_SHARE, Watch


def until_it_falls(watch, dice, worse, better, requests):
    """The number of the request, or None. Requests are sampled as the watch asks."""
    for number in range(requests):
        if dice.random() < watch.share():
            watch.see(dice.choices([-1, 1, 0], [worse, better, 1 - worse - better])[0], 0.0)
            if watch.has_fallen:
                return number
    return None


@pytest.mark.parametrize("noise", [0.0, 0.05, 0.3])
def test_false_alarms_are_rare_even_at_the_very_bound(noise):
    dice = random.Random(0)
    falls = [until_it_falls(Watch(), dice, noise + MARGIN, noise, 4000) for _ in range(100)]
    assert sum(fall is not None for fall in falls) <= 5


def test_a_late_and_total_fall_is_found_within_300_requests():
    dice, waits = random.Random(0), []
    for _ in range(40):
        watch = Watch()
        assert until_it_falls(watch, dice, 0.04, 0.04, 5000) is None
        waits.append(until_it_falls(watch, dice, 0.6, 0.08, 1000))
    assert max(waits) <= 300


def test_more_is_compared_after_a_change_or_a_loss_and_less_when_money_is_short():
    watch = Watch()
    assert watch.share() == 1
    for _ in range(200):
        watch.see(0, 0.0)
    assert (watch.share(), watch.share(thrift=0.1)) == pytest.approx((USUAL_SHARE, 0.1 * USUAL_SHARE))
    watch.see(-1, 0.0)
    assert watch.share(thrift=0.1) > 3 * USUAL_SHARE
    watch.changed()
    assert watch.share() == 1


def test_one_bad_conversation_is_not_a_fall():
    watch = Watch()
    for turn in range(1, 101):
        watch.see(-1, 0.0, turn)
    assert not watch.has_fallen


def test_the_cost_is_judged_by_conversations():
    watch = Watch()
    for turn in range(1, 1001):
        watch.pay(2, 1, turn)
    assert watch.cost_share == 0
    for _ in range(250):
        watch.pay(1.2, 1)
    assert watch.cost_share == pytest.approx(1.2)


def test_a_policy_shows_its_quality_only_by_enough_comparisons_of_its_own():
    watch = Watch()
    for gain in [0] * 297 + [-1] * 3:
        assert not watch.has_shown(-0.5)
        watch.see(gain, 0.0)
    assert watch.has_shown(-0.01) and not watch.has_shown(0)
    watch.changed()
    assert not watch.has_shown(-0.5)
