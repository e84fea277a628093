"""What a seed stands for: a job, a fault, its victim, its moment and its length. Pure."""

import random
from dataclasses import dataclass, replace

_ANY = ("start", "staging", "staging", "training", "training", "training", "ending")
_RANKS = ("training",)
_SOURCE = ("start", "staging", "staging", "staging")
# A fault's weight, and the phases in which it can strike.
FAULTS = {
    "kill rank": (8, _RANKS),
    "freeze rank": (5, _RANKS),
    "kill agent": (9, _ANY),
    "preempt agent": (4, _ANY),
    "freeze agent": (5, _ANY),
    "kill node": (7, _ANY),
    "freeze node": (5, _ANY),
    "cut node": (7, _ANY),
    "kill flow": (10, _ANY),
    "freeze flow": (4, _ANY),
    "kill worker": (2, _ANY),
    "kill server": (1.5, _ANY),
    "cut server": (2, _ANY),
    "freeze server": (2, _ANY),
    "cut source": (5, _SOURCE),
    "freeze source": (4, _SOURCE),
    "cut output": (6, _ANY),
    "freeze output": (4, _ANY),
    "fill output": (3, _ANY),
    "fill scratch": (8, _ANY),
    "corrupt replica": (6, _RANKS),  # and then a rank is killed
    "kill partners": (6, _RANKS),  # two nodes that hold each other's replicas, with their disks
    "kill restart": (6, _RANKS),  # a rank, and then an agent while the job restarts in place
}
OF_TIERS = ("corrupt replica", "kill partners", "kill restart")
_LOCAL_ONLY, _LABS_ONLY = ("fill output",), ("cut node",)
SOURCES = ("http folder", "s3 folder", "x.tar", "x.tgz", "x.zip")
STREAMS = ("fits", "window")


@dataclass(frozen=True)
class Scenario:
    kind: str
    seed: int
    fault: str
    phase: str
    moment: float  # how far into the phase, from 0 to 1
    lasts_s: float  # unless the run ends sooner
    ranks: tuple[int, ...]
    victim: int  # a node's index
    source: str
    partition: bool
    output: str
    restarts: int
    keep: int | None
    adopt: bool  # whether a lost flow is run again at once, or only after the job has ended alone
    trainer: bool
    replicas: int
    upload_every_s: float
    stream: str | None = None  # one of STREAMS

    @property
    def needs_the_lab_alone(self):
        return self.kind != "local" and self.fault in ("kill node", "cut node")

    def __str__(self):
        when = f"{self.phase} {self.moment:.0%}" + f", stream {self.stream}" * bool(self.stream)
        return f"{self.kind} {self.seed}: {self.fault} #{self.victim}, {when}, {self.lasts_s:.0f} s"


def draw(kind, seed, fault=None, trainer=False, stream=None):
    rng = random.Random(f"{kind} {seed}")
    names = [n for n in FAULTS if n not in (_LABS_ONLY if kind == "local" else _LOCAL_ONLY)]
    (drawn,) = rng.choices(names, [FAULTS[name][0] for name in names])
    fault = fault or drawn
    ranks = rng.choice(((2, 1), (1, 1), (1, 2), (2, 1, 1)))
    ranks = (1, 1) if trainer else ranks
    on_path = kind == "local" and rng.random() < 0.5 and "output" not in fault
    scenario = Scenario(
        kind=kind,
        seed=seed,
        fault=fault,
        phase=rng.choice(FAULTS[fault][1] if fault in FAULTS else _ANY),
        moment=rng.random(),
        lasts_s=rng.choice((rng.uniform(1, 8), rng.uniform(1, 8), rng.uniform(20, 50), 100)),
        ranks=ranks,
        victim=rng.randrange(len(ranks)),
        source=rng.choice(SOURCES),
        partition=rng.random() < 0.2 and not trainer,
        output="path" if on_path or fault == "fill output" else "s3",
        restarts=max(rng.choice((0, 2, 2)), 2 * (fault in OF_TIERS)),
        keep=rng.choice((None, None, 1)),
        adopt=rng.random() < 0.6,
        trainer=trainer,
        replicas=max(rng.choice((1, 2)), 2 * (fault in OF_TIERS)),
        upload_every_s=rng.choice((2, 3600) if fault in OF_TIERS else (0, 0, 2, 3600)),
    )
    drawn = rng.choice((None, *STREAMS)) if "folder" in scenario.source else None
    if not (stream := stream or drawn):
        return scenario
    return replace(
        scenario,
        stream=stream,
        source=rng.choice(SOURCES[:2]),
        partition=False,
        phase="training" if stream == "window" and "source" in fault else scenario.phase,
    )
