"""A node that never starts, dies, is cut off or freezes is named within a minute, on any back end.

Subclass `Losses`, and supply `job`, `lab` and `kind`. With -s, the tests print their timings.
"""

import os
import signal
import time

import pytest
from chaos.sites import SITES

from nodestage.errors import NodestageError
from nodestage.report.observer import Observer, observed_by
from support import wait_for
from support.lab import QUICK, START_S, STEADY

LIMIT_S = 60


class Stopwatch(Observer):
    """Times, from `start`, the first mention of the victim to the user, and the end of the run."""

    def __init__(self, victim):
        self._victim = victim
        self._began = self._named_s = None

    def start(self):
        self._began = time.monotonic()

    def line(self, text, warning=False):
        news = warning or text.startswith("waiting")
        if self._began and news and self._victim in text and self._named_s is None:
            self._named_s = time.monotonic() - self._began

    def check(self, label, running):
        with pytest.raises(NodestageError, match=self._victim) as caught:
            running()
        ended_s = time.monotonic() - self._began
        named_s = self._named_s or ended_s
        print(
            f"\n{label}: named after {named_s:.0f} s, ended after {ended_s:.0f} s: {caught.value}"
        )
        assert named_s < LIMIT_S and ended_s < 2 * LIMIT_S


def agent_of(job, node):
    """A lab's processes show in this machine's /proc."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/cmdline") as file:
                argv = file.read().split("\0")
            with open(f"/proc/{pid}/root{argv[3]}/job.json") as file:
                if argv[2:5:2] == ["agent", node] and job.prefix in file.read():
                    return int(pid)
        except (OSError, IndexError, ValueError):
            continue
    raise AssertionError(f"{node} has no agent")


@pytest.mark.usefixtures("api")
class Losses:
    @pytest.fixture
    def site(self, kind, tmp_path):
        return SITES[kind](tmp_path)

    @pytest.fixture
    def watch(self, job, lab):
        job.tidy = False
        job.set(cluster={"nodes": ",".join(lab.nodes[:2]), "gpus": False, **QUICK}).script(STEADY)
        with observed_by(watch := Stopwatch(lab.nodes[1])):
            yield watch

    def test_a_node_that_never_starts(self, job, lab, kind, site, watch):
        job.set(cluster={"start_timeout": START_S})
        site.crash(lab.nodes[1])
        try:
            watch.start()
            watch.check(f"{kind}, never starts", job.train)
        finally:
            site.boot(lab.nodes[1])

    @pytest.mark.parametrize(("harm", "mend"), [("crash", "boot"), ("cut", "heal")])
    def test_a_node_that_is_lost_in_training(self, job, lab, kind, site, watch, harm, mend):
        running = job.begin()
        watch.start()
        getattr(site, harm)(lab.nodes[1])
        try:
            watch.check(f"{kind}, {harm}", running.result)
        finally:
            getattr(site, mend)(lab.nodes[1])

    def test_a_node_that_is_lost_in_staging(self, job, lab, kind, site, watch):
        job.web.files["f"], job.web.hold_after_bytes = bytes(1 << 20), 1000
        running = job.dataset(f"{job.web.url}/f").in_background()
        wait_for(lambda: job.web.sent_bytes, 300)
        watch.start()
        site.cut(lab.nodes[1])
        try:
            watch.check(f"{kind}, cut in staging", running.result)
        finally:
            job.web.hold_after_bytes = None
            site.heal(lab.nodes[1])

    def test_an_agent_that_freezes(self, job, lab, kind, watch):
        running = job.begin()
        os.kill(pid := agent_of(job, lab.nodes[1]), signal.SIGSTOP)
        watch.start()
        watch.check(f"{kind}, frozen agent", running.result)
        wait_for(lambda: not os.path.exists(f"/proc/{pid}/cwd"), 90, "the frozen agent's end")
