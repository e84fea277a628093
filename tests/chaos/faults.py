"""Breaking things. Each fault is a context manager that mends what it can on the way out."""

import contextlib
import os
import re
import signal
import threading
import time

from chaos.orchestrators import signal_group
from chaos.scenarios import OF_TIERS
from chaos.sites import marked_processes
from nodestage.system.files import remove_tree
from nodestage.system.processes import send_signal, started_at


def victims(trial):
    """The processes that the fault is aimed at, or None if it is aimed at something else."""
    target = "rank" if trial.scenario.fault in OF_TIERS else trial.scenario.fault.split()[-1]
    if target not in ("rank", "agent", "node"):
        return None
    return _processes(trial, target, trial.scenario.victim)


def _processes(trial, target, index):
    on_node = {
        pid: (argv, env)
        for pid, (argv, env) in marked_processes(trial).items()
        if env.get("NODESTAGE_RUN", "").endswith(f"-{index}")
    }
    if target == "rank":
        return [pid for pid, (_, env) in on_node.items() if "RANK" in env][-1:]
    agents = [pid for pid, (argv, _) in on_node.items() if argv[2:3] == ["agent"]]
    return agents[:1] if target == "agent" or not agents else list(on_node)


def inject(trial, pids):
    action, target = trial.scenario.fault.split()
    site, node = trial.site, trial.victim
    if trial.scenario.fault in OF_TIERS:
        return _between(lambda: _strike_tiers(trial, target, pids))
    if trial.scenario.needs_the_lab_alone:
        do, undo = (site.crash, site.boot) if action == "kill" else (site.cut, site.heal)
        return _between(lambda: do(node), lambda: undo(node))
    if target == "worker":  # as systemd ends it, or as its machine does
        number = signal.SIGTERM if trial.scenario.seed % 2 else signal.SIGKILL
        return _between(lambda: signal_group(trial.driver.pid, number))
    if pids or target == "flow":
        return _signalled(action, pids or [trial.driver.pid])
    if action == "kill":
        return _between(trial.server.kill, trial.server.start)
    if action == "fill":
        return _filled(trial.folder / "out" if target == "output" else site.seen(trial, node))
    gate, state = trial.gates[target], "frozen" if action == "freeze" else "down"
    return _between(lambda: setattr(gate, "state", state), lambda: setattr(gate, "state", "open"))


def _strike_tiers(trial, target, rank):
    scenario, site = trial.scenario, trial.site
    if target == "partners":
        send_signal([*_processes(trial, "node", 0), *_processes(trial, "node", 1)], signal.SIGKILL)
        for node in trial.nodes[:2]:
            for pattern in ("*/runs/*/outbox", "*/kept"):
                for folder in site.seen(trial, node).glob(pattern):
                    with contextlib.suppress(OSError):
                        remove_tree(folder)
        return
    first = sum(scenario.ranks[: scenario.victim])
    own = {f"rank-{first + n}" for n in range(scenario.ranks[scenario.victim])}
    for pattern in ("*/runs/*/outbox/*/*/step-*/*", "*/kept/*/files/*/step-*/*"):
        for copy in site.seen(trial, trial.victim).glob(pattern) if target == "replica" else ():
            with contextlib.suppress(OSError):
                if copy.name not in own and not scenario.trainer:
                    copy.write_bytes(bytes(copy.stat().st_size))
    agent = _processes(trial, "agent", scenario.seed % len(scenario.ranks))
    send_signal(rank, signal.SIGKILL)
    if target == "restart":
        time.sleep(scenario.moment)
        send_signal(agent, signal.SIGKILL)


def is_instant(scenario):
    """Whether there is nothing to mend."""
    lasting = scenario.needs_the_lab_alone or scenario.fault == "kill server"
    return scenario.fault.startswith(("kill", "preempt", "corrupt")) and not lasting


def cause(trial):
    """What an error must say to have named the fault."""
    action, target = trial.scenario.fault.split()
    node = rf"(?<![\w/-]){trial.victim}(?![\w/-])"
    how = {
        "kill rank": r"SIGKILL|signal 9",
        "freeze rank": r"progress|frozen",
        "preempt agent": r"taken back|told to end|evict|ended with code",
        "fill scratch": r"No space|filled up|is free|is full|no room",
    }
    if target in ("rank", "agent", "node", "scratch"):
        usual = r"lost|silent|reach|did not start|killed|no word|frozen|ssh connection|fail"
        return rf"(?=.*{node})(?=.*({how.get(trial.scenario.fault, usual)}))"
    if target == "server":
        return "Prefect server"
    if target == "flow":  # the agents have given up on it
        return r"[Nn]o flow|no word"
    place = re.escape(trial.output_url if target == "output" else trial.source_shown)
    return f"(?=.*{place})" + "(?=.*No space)" * (action == "fill")


def must_be_survived(scenario):
    if scenario.fault in OF_TIERS:
        return True
    if scenario.fault.startswith(("cut", "freeze")) and scenario.lasts_s < 10:
        return not scenario.needs_the_lab_alone or scenario.phase == "training"
    lost = scenario.fault.endswith(("rank", "agent", "node")) and not scenario.needs_the_lab_alone
    return lost and scenario.restarts > 0


@contextlib.contextmanager
def _between(do, undo=lambda: None):
    do()
    try:
        yield
    finally:
        undo()


def _signalled(action, pids):
    births = {pid: started_at(pid) for pid in pids}
    number = {"kill": signal.SIGKILL, "preempt": signal.SIGTERM, "freeze": signal.SIGSTOP}[action]

    def thaw():
        send_signal([p for p in pids if births[p] and started_at(p) == births[p]], signal.SIGCONT)

    return _between(lambda: send_signal(pids, number), thaw)


@contextlib.contextmanager
def _filled(disk):
    """As by another user, who also takes whatever is freed. The disk is the trial's own tmpfs."""
    assert os.statvfs(disk).f_blocks * os.statvfs(disk).f_frsize <= 64 << 20
    mended = threading.Event()

    def take_all():
        with contextlib.suppress(OSError):
            while file.write(bytes(1 << 18)):
                pass

    def keep_full():
        while not mended.wait(0.1):
            take_all()

    with open(disk / "someone else's", "wb", buffering=0) as file:
        take_all()
        (thread := threading.Thread(target=keep_full)).start()
        try:
            yield
        finally:
            mended.set()
            thread.join()
            os.unlink(file.name)
