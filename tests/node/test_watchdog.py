from nodestage.node.watchdog import Watchdog, Workload
from nodestage.protocol.steps import Stage
from nodestage.protocol.timing import Timing


def ends_after(tick_s=2, marker=lambda now: 0, steps=(Stage,), **state):
    now = 0
    watchdog = Watchdog(Timing(), lambda: now)
    for now in range(0, 25_000, tick_s):
        if watchdog.check(Workload(frozenset(steps), marker(now), **state)):
            return now - tick_s
    return None


def test_how_long_a_step_may_stand_still():
    assert ends_after() == Timing().listing_s
    assert ends_after(leaving=True) == Timing().save_s
    assert ends_after(abandoned=True) == Timing().abandoned_s
    assert ends_after(abandoned=True, marker=lambda now: now // 1000) is None
    assert ends_after(abandoned=True, tick_s=1000) is None  # the whole job was suspended
    assert ends_after(steps=(), abandoned=True, leaving=True) is None
