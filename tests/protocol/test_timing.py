import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage.control.plan import plan_training
from nodestage.protocol.job import ResolvedJob
from nodestage.protocol.timing import ORDER, Timing
from nodestage.spec import load_job


@given(st.floats(0.05, 100))
def test_every_allowed_scale_keeps_the_limits_in_order(scale):
    timing = Timing().scaled(scale)
    assert all(getattr(timing, shorter) < getattr(timing, longer) for shorter, longer, _ in ORDER)
    assert timing.call_s == Timing().call_s * scale
    assert timing.heartbeat_s <= Timing().heartbeat_s


def test_limits_in_the_wrong_order_are_refused_with_the_reason():
    with pytest.raises(ValueError, match="peer_silence_s must be less than unreachable_s: the"):
        dataclasses.replace(Timing(), peer_silence_s=Timing().unreachable_s)


def test_the_scale_reaches_the_nodes_and_does_not_make_it_another_job(project):
    def resolved(scale):
        project.script("").set(cluster={"time_scale": scale})
        return plan_training(load_job(str(project.file), training=True)).request.job

    assert ResolvedJob.from_json(resolved(3).to_json()).timing.silence_s == 3 * Timing().silence_s
    assert resolved(3).digest == resolved(1).digest
