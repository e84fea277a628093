import threading

from nodestage.system.deadline import AwakeClock, Deadline, Interval


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_a_deadline_expires_unless_there_is_progress():
    deadline = Deadline(10, clock := Clock())
    for clock.now, marker, expired in [
        (9, 1, False),
        (19, 1, False),
        (20, 1, True),
        (21, 2, False),
    ]:
        deadline.restart_on_progress(marker)
        assert deadline.expired == expired
    assert deadline.remaining_s == 10


def test_a_process_that_was_suspended_past_its_limit_looks_once_more():
    def suspended_during_the_first_look():
        happened, clock.now = clock.now > 0, 3600
        return happened

    clock = Clock()
    assert Deadline(10, clock).wait_for(suspended_during_the_first_look)


def test_a_wait_ends_with_its_limit_or_its_stop():
    assert Deadline(0.05).wait_for(lambda: 0) is None
    (stop := threading.Event()).set()
    assert len(list(Deadline().polls(stop=stop))) == 1


def test_a_restart_during_the_last_look_keeps_the_wait_going():
    deadline = Deadline(10, clock := Clock())
    clock.now = 11
    looks = deadline.polls()
    next(looks)
    deadline.restart()
    assert next(looks, "over") is None


def test_an_interval_is_due_once_a_period():
    clock = Clock()
    at_once, later = Interval(5, clock=clock), Interval(5, at_once=False, clock=clock)
    due = {}
    for clock.now in (0, 4, 5, 6):
        due[clock.now] = (at_once.due(), later.due())
    assert due == {0: (True, False), 4: (False, False), 5: (True, True), 6: (False, False)}


def test_a_suspension_does_not_count_as_time_awake():
    awake, readings = AwakeClock(clock := Clock()), []
    for clock.now in (1, 2, 5000, 5001):
        readings.append(awake())
    assert readings == [1, 2, 4, 5]
