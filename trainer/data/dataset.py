"""The data of a run: each node reads its own copy, and all come to the same classes and splits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from nodestage.errors import NodestageError
from nodestage.protocol.codec import Json, digest
from nodestage.trainer.data.classes import ClassMap
from nodestage.trainer.data.index import SampleIndex
from nodestage.trainer.data.local import DatasetFolder, LocalDataset
from nodestage.trainer.data.samples import DataKeys, whole_number
from nodestage.trainer.data.splits import HELD_OUT, TRAIN

T = TypeVar("T")
_MOST_NAMED = 20  # in an error, of which only the last lines are shown


class Collective:
    """The nodes that open the data together. This one is a node by itself."""

    def advanced(self, activity: str) -> None:
        """The work at hand has advanced."""

    def work(self, task: Callable[[], T]) -> T:
        """Do long work of this node's own. If it fails on one node, it fails on all."""
        return task()

    def gather(self, value: Any) -> list[Any]:
        """Each node's value."""
        return [value]

    def say(self, text: str) -> None:
        print(text, flush=True)


@dataclass(frozen=True)
class DataRequest:
    """The fields with the names of the job's keys mean the same."""

    train: DatasetFolder
    val: DatasetFolder | None = None
    others: list[Path] = field(default_factory=list)  # where else label files may be
    choices: DataKeys = field(default_factory=DataKeys)
    label_offset: int = 0
    num_classes: int | None = None
    check_images: str = "quick"
    bad_images: str = "fail"
    shrink: int | None = None
    evaluate_only: bool = False
    threads: int = 1  # for the work that one process does for its node


@dataclass(frozen=True)
class Split:
    index: SampleIndex | None  # None on a node whose share has none of it
    samples: int  # over all nodes
    shares: tuple[int, ...]  # each node's count, if it is partitioned
    digest: str
    description: str


@dataclass(frozen=True)
class Data:
    classes: list[str]
    train: Split | None
    val: Split | None
    left_out: int
    shrink: int | None


def open_copies(wanted: DataRequest, company: Collective) -> tuple[LocalDataset, LocalDataset]:
    """The copies that hold the training and the validation split, which may be one."""
    choices, others, pulse = wanted.choices, wanted.others, company.advanced
    if wanted.val is None:
        both = LocalDataset(wanted.train, choices, others, pulse, training=True)
        return both, both
    alone = DataKeys(**{**vars(choices), "val_path": "none", "val_labels": None})
    apart = DataKeys(**{**vars(choices), "train_path": None, "train_labels": None})
    return (
        LocalDataset(wanted.train, alone, [*others, wanted.val.path], pulse, training=True),
        LocalDataset(wanted.val, apart, [*others, wanted.train.path], pulse, training=False),
    )


def open_data(wanted: DataRequest, company: Collective) -> Data:
    train_copy, val_copy = company.work(lambda: open_copies(wanted, company))
    for note in dict.fromkeys(train_copy.notes + val_copy.notes):
        company.say(note)
    training = _Shared(train_copy, TRAIN, wanted.train, company)
    source = wanted.val or wanted.train
    candidates = [_Shared(val_copy, role, source, company) for role in (*HELD_OUT, "all")]
    naming = training
    if wanted.evaluate_only and not training.count:
        naming = next((each for each in candidates if each.count), training)
    else:
        training.require_samples_everywhere()
    naming.raise_problem(even_if_empty=not naming.count)
    classes = ClassMap.of(naming.labels, naming.numbered, wanted.label_offset, wanted.num_classes)
    validation = next((each for each in candidates if each.serves(classes)), None)
    if validation and classes.by_number and validation.numbered:  # it may have the last class
        labels = naming.labels | validation.labels
        classes = ClassMap.of(labels, True, wanted.label_offset, wanted.num_classes)
    if naming.numbered:
        _remark_on_numbers(naming.labels, wanted, company)
    _remark_on_case(classes.names, company)
    used = [each for each in (training, validation) if each and each.count]
    checked = used[-1:] if wanted.evaluate_only else used
    left_out = _find_bad_images(checked, wanted, company)
    shrink = None if wanted.evaluate_only else wanted.shrink
    return Data(
        classes.names,
        training.split(classes, shrink, wanted.threads) if training.count else None,
        validation.split(classes, None, wanted.threads) if validation else None,
        left_out,
        shrink,
    )


def _remark_on_numbers(labels: set[str], wanted: DataRequest, company: Collective) -> None:
    numbers = {whole_number(label) for label in labels}
    words = sorted(label for label in labels if whole_number(label) is None)
    if not words and not wanted.label_offset and 1 in numbers and not numbers & {0, -1}:
        company.say("no label is 0; if the labels count from 1, set `train.label_offset: 1`")
    elif 0 < len(words) < len(labels) / 2:
        company.say(f"the label {words[0]!r} is no whole number, so all labels are taken for names")


def _remark_on_case(names: list[str], company: Collective) -> None:
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(name.casefold(), name)) != name:
            company.say(f"the labels {other!r} and {name!r} are two classes")
            return


def _find_bad_images(splits: list[_Shared], wanted: DataRequest, company: Collective) -> int:
    named = [line for each in splits for line in each.find_bad(wanted)]
    count = len(named)
    if count and wanted.bad_images == "fail":
        for line in named[_MOST_NAMED:]:
            company.say(line)
        more = f"\n  and {count - _MOST_NAMED:,} more, in the log" * (len(named) > _MOST_NAMED)
        listing = "".join(f"\n  {line}" for line in named[:_MOST_NAMED])
        raise NodestageError(
            f"{count:,} image(s) cannot be used:{listing}{more}\nMend or remove them in the "
            "source, or leave them out with `train.bad_images: skip`."
        )
    for line in named:
        company.say(f"left out: {line}")
    return count


class _Shared:
    """One split, as all nodes have it. Every rank must make the same calls in the same order."""

    def __init__(
        self, copy: LocalDataset, role: str, source: DatasetFolder, company: Collective
    ) -> None:
        self._copy, self._role, self._company = copy, role, company
        self._partitioned = source.partitioned
        self._own = own = copy.facts.get(role, {})
        self._nodes: list[Json] = company.gather(own) if source.partitioned else [own]
        # A share that lacks the split's folder must not match its list with namesakes elsewhere.
        if any(facts and not facts["borrowed"] for facts in self._nodes):
            self._nodes = [{} if facts.get("borrowed") else facts for facts in self._nodes]
            self._own = {} if own.get("borrowed") else own
        self._held = [facts for facts in self._nodes if facts.get("count")]
        self.count = sum(facts["count"] for facts in self._held)
        self.labels = {label for facts in self._held for label in facts["labels"]}
        self.numbered = all(facts["numbered"] for facts in self._held)
        self._bad: dict[int, str] = {}

    def __str__(self) -> str:
        return str(next(facts["where"] for facts in (*self._held, *self._nodes) if facts))

    def raise_problem(self, even_if_empty: bool) -> None:
        for facts in self._nodes:
            if "problem" in facts and (even_if_empty or facts["kind"] != "empty"):
                raise NodestageError(facts["problem"])
        if even_if_empty and not self.count:
            missing = next((f["missing"][0] for f in self._nodes if f.get("missing")), None)
            example = f", such as {missing}" if missing else ""
            raise NodestageError(
                f"There are no samples in {self}: its shards are empty, or the files that it "
                f"lists are absent{example}. Check `train.train_path` and `train.val_path`."
            )

    def require_samples_everywhere(self) -> None:
        layouts = {facts["layout"] for facts in self._held}
        if self.count and (len(self._held) < len(self._nodes) or len(layouts) > 1):
            raise NodestageError(
                f"{len(self._held)} of {len(self._nodes)} nodes got training samples, as "
                f"{' or '.join(sorted(layouts))}. With `placement: partition` every node needs "
                "some: use more shards, `unpack: nested` or `placement: replicate`."
            )

    def serves(self, classes: ClassMap) -> bool:
        """Whether to validate on it. It is an error if one that is meant for that cannot be."""
        present = [facts for facts in self._nodes if facts]
        if not present:
            return False
        optional = self._role == "test" or not all(facts["certain"] for facts in present)
        if optional and (not self.count or any(f.get("kind", "empty") != "empty" for f in present)):
            wrong = next((f["problem"] for f in present if f.get("kind") == "wrong"), None)
            if wrong:
                self._company.say(f"not validating on {self}: {wrong}")
            return False
        self.raise_problem(even_if_empty=not self.count)
        known = classes.classes_of(self.labels, self.numbered)
        unknown = sorted(self.labels - known.keys())
        if classes.by_number and self.numbered:
            unknown = [n for n in unknown if (v := whole_number(n)) is None or v < classes.offset]
        if optional and len(unknown) == len(self.labels):
            return False  # as in test/unknown/, or labelled -1
        if unknown:
            raise NodestageError(
                f"{self} has {', '.join(unknown[:5])}, unlike the training split, whose classes "
                f"are {', '.join(classes.names[:5])}{', ...' * (len(classes.names) > 5)}. Label "
                "both alike, or see `train.label_offset` and `train.val_path`."
            )
        return True

    def find_bad(self, wanted: DataRequest) -> list[str]:
        """A line for each sample that cannot be used, on any node."""

        def check() -> list[str]:
            if not self._own.get("count") or wanted.check_images == "none":
                return []
            self._bad = self._copy.check(
                self._role, wanted.check_images == "decode", wanted.threads
            )
            index = self._copy.index(self._role)
            return [f"{index.name(sample)} is {what}" for sample, what in self._bad.items()]

        lines = self._company.work(check)
        if self._partitioned:
            lines = [line for each in self._company.gather(lines) for line in each]
        return lines + self._missing()

    def _missing(self) -> list[str]:
        if max(facts.get("listed", 0) for facts in self._nodes) <= self.count:
            return []
        absent = self._copy.missing(self._role) if self._own.get("listed") else []
        if self._partitioned:
            lists = self._company.gather(absent if self._own.get("listed") else None)
            absent = sorted(set.intersection(*(set(each) for each in lists if each is not None)))
        return [f"{name} is not in the dataset" for name in absent]

    def split(self, classes: ClassMap, shrink: int | None, threads: int) -> Split:
        def open_index() -> SampleIndex | None:
            if not self._own.get("count"):
                return None
            copy, role = self._copy, self._role
            index = copy.shrunk(role, shrink, threads) if shrink else copy.index(role)
            known = classes.classes_of(self.labels, self.numbered)
            index = index.with_classes([known[label] for label in self._own["labels"]])
            return index.without(list(self._bad)) if len(self._bad) < len(index) else None

        index = self._company.work(open_index) if shrink else open_index()
        own = [len(index or ()), digest([self._own.get("digest"), sorted(self._bad)])]
        counts, digests = zip(*self._company.gather(own), strict=True)
        if not self._partitioned and len(set(digests)) > 1:
            raise NodestageError(
                f"The nodes do not find the same samples in {self}: they count {list(counts)}. "
                "Give them the same version of DALI, and run `nodestage cache verify`."
            )
        if not sum(counts) or (self._role == TRAIN and not all(counts)):
            raise NodestageError(f"No usable image is left in {self}. Mend them in the source.")
        layout = self._held[0]["layout"]
        if not self._partitioned:
            return Split(index, counts[0], (), digests[0], f"{self} ({layout})")
        return Split(index, sum(counts), counts, digest(digests), f"{self} ({layout})")
