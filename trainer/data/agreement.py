"""Decides on the classes and splits from what all nodes found. Every node decides alike."""

from __future__ import annotations

import dataclasses
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.protocol.data_summary import (
    DatasetFindings,
    DataSummary,
    LeftOutFiles,
    NodeFindings,
    SplitFacts,
    SplitFault,
    SplitSummary,
)
from nodestage.trainer.data.classes import ClassMap
from nodestage.trainer.data.local import DatasetFolder
from nodestage.trainer.data.samples import DataKeys, whole_number
from nodestage.trainer.data.splits import HELD_OUT, TRAIN

_MOST_DOUBTS = 5
_FEW_SAMPLES = 50  # with fewer, a class for each may well be meant


@dataclass(frozen=True)
class DataRequest:
    """What a job asks for. The fields with the names of the job's keys mean the same."""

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
    # A job with a checkpoint is only warned of doubts: a key added now would keep it from resuming.
    resuming: bool = False

    @property
    def partitioned(self) -> bool:
        return self.train.partitioned or bool(self.val and self.val.partitioned)


class SharedSplit:
    """One split, as all nodes have it. `nodes` has one entry unless it is partitioned."""

    def __init__(self, role: str, nodes: list[DatasetFindings], partitioned: bool) -> None:
        self.role, self.partitioned = role, partitioned
        present = [each.splits[role] for each in nodes if role in each.splits]
        # A share that lacks the split's folder must not match its list with namesakes elsewhere.
        self._borrowed = all(facts.borrowed for facts in present)
        self._nodes, self._present = len(nodes), list(filter(self.counts, present))
        self._held = held = [facts for facts in self._present if facts.count]
        self.count = sum(facts.count for facts in held)
        self.labels: Counter[str] = sum((Counter(facts.labels) for facts in held), Counter())
        self.numbered = all(facts.numbered for facts in held)
        self.class_names = held[0].class_names if held else []
        self.layout = held[0].layout if held else ""
        self.doubts = [doubt for facts in held for doubt in facts.doubts]
        self.unreadable: str | None = None  # set by `serves`
        self.absent_count = max((facts.listed for facts in self._present), default=0) - self.count
        self.absent_shards = _in_all(facts.absent_shards for facts in held)
        self.shard_gaps = _in_all(facts.shard_gaps for facts in held)

    def __str__(self) -> str:
        return (self._held or self._present)[0].where

    def counts(self, facts: SplitFacts) -> bool:
        """Whether what one node found is part of the split."""
        return self._borrowed or not facts.borrowed

    def raise_problem(self, even_if_empty: bool) -> None:
        for facts in self._present:
            if facts.problem and (even_if_empty or facts.fault is not SplitFault.EMPTY):
                raise NodestageError(facts.problem)
        if even_if_empty and not self.count:
            missing = next((f.first_missing for f in self._present if f.first_missing), None)
            example = f", such as {missing}" if missing else ""
            raise NodestageError(
                f"There are no samples in {self}: its shards are empty, or the files that it "
                f"lists are absent{example}. Check `train.train_path` and `train.val_path`."
            )

    def require_samples_everywhere(self) -> None:
        layouts = {facts.layout.partition(" and ")[0] for facts in self._held}
        if self.count and (len(self._held) < self._nodes or len(layouts) > 1):
            raise NodestageError(
                f"{len(self._held)} of {self._nodes} nodes got training samples, as "
                f"{' or '.join(sorted(layouts))}. With `placement: partition` every node needs "
                "some, and the label files: use more shards, `unpack: nested`, `everywhere` or "
                "`placement: replicate`."
            )

    def serves(self, classes: ClassMap, notes: list[str]) -> bool:
        """Whether to validate on it. It is an error if one that is meant for that cannot be."""
        if not (present := self._present):
            return False
        optional = self.role == "test" or not all(facts.certain for facts in present)
        faults = {facts.fault for facts in present} - {None, SplitFault.EMPTY}
        if optional and (not self.count or faults):
            if wrong := next((f.problem for f in present if f.fault is SplitFault.WRONG), None):
                notes.append(f"not validating on {self}: {wrong}")
                self.unreadable = wrong
            return False
        self.raise_problem(even_if_empty=not self.count)
        unknown = sorted(self.labels.keys() - classes.classes_of(self.labels, self.numbered).keys())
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

    def compare_names(self, classes: ClassMap, shown: list[str]) -> None:
        """Doubt it if, by its own names for its numbers, they mean other classes of training."""
        own, known = dict[int | None, str](enumerate(self.class_names)), set(shown)
        for label, number in classes.classes_of(self.labels, self.numbered).items():
            if (name := own.get(whole_number(label))) in known and name != shown[number]:
                self.doubts.append(
                    f"The label {label} is {name} in {self}, and {shown[number]} in training. "
                    "Save both splits with the classes in one order."
                )
                return

    def summary(self, classes: ClassMap) -> SplitSummary:
        per_class = [0] * len(classes.names)
        for label, number in classes.classes_of(self.labels, self.numbered).items():
            per_class[number] += self.labels[label]
        return SplitSummary(str(self), self.layout, self.count, per_class)


@dataclass(frozen=True)
class Agreement:
    """If `summary.refusal` is set, the rest shows what would have been trained on."""

    classes: ClassMap
    train: SharedSplit | None
    val: SharedSplit | None
    summary: DataSummary


def agree(request: DataRequest, nodes: list[NodeFindings]) -> Agreement:
    """`nodes` has each node's findings, or only this node's if nothing is partitioned."""
    val_folder = request.val or request.train
    in_train = [node.train for node in nodes][: None if request.train.partitioned else 1]
    in_val = [node.val or node.train for node in nodes][: None if val_folder.partitioned else 1]
    findings = in_train + in_val * bool(request.val)
    notes = [note for each in findings for note in each.notes]
    training = SharedSplit(TRAIN, in_train, request.train.partitioned)
    candidates = [SharedSplit(role, in_val, val_folder.partitioned) for role in (*HELD_OUT, "all")]
    naming = training
    if request.evaluate_only and not training.count:
        naming = next((each for each in candidates if each.count), training)
    else:
        training.require_samples_everywhere()
    naming.raise_problem(even_if_empty=not naming.count)
    offset, count = request.label_offset, request.num_classes
    count = count or (len(naming.class_names) - offset if naming.class_names else None)
    classes = ClassMap.of(naming.labels, naming.numbered, offset, count)
    validation = next((each for each in candidates if each.serves(classes, notes)), None)
    if validation and classes.by_number and validation.numbered:  # it may have the last class
        classes = ClassMap.of(naming.labels | validation.labels, True, offset, count)
    used = [each for each in (training, validation) if each and each.count]
    notes += _remarks(naming, classes, request)
    notes += _remarks_on_files(used, findings, request)
    if not validation and (wrong := _unreadable_validation(candidates)):
        training.doubts.append(f"{wrong} To validate on nothing, set `train.val_path: none`.")
    shown = _shown_names(classes, naming.class_names)
    if validation:
        validation.compare_names(classes, shown)
    refusal = _refusal(used[-1:] if request.evaluate_only else used, request, notes)
    spare = [each for each in candidates if each.count and each is not validation]
    summary = DataSummary(
        classes=shown,
        train=training.summary(classes) if training.count else None,
        val=validation.summary(classes) if validation else None,
        label_files=sum(each.label_files for each in findings),
        left_out=_left_out(findings, spare),
        notes=list(dict.fromkeys(notes)),
        refusal=refusal,
    )
    return Agreement(classes, training if training.count else None, validation, summary)


def _unreadable_validation(candidates: list[SharedSplit]) -> str | None:
    """Why a validation split could not be read. A test split's list often has no labels."""
    return next((s.unreadable for s in candidates if s.unreadable and s.role != "test"), None)


def _in_all(lists: Iterable[list[str]]) -> list[str]:
    sets = [set(each) for each in lists]
    return sorted(set.intersection(*sets)) if sets else []


def _shown_names(classes: ClassMap, own: list[str]) -> list[str]:
    """The classes' names. Numbers take the names that the data has for them."""
    named = own[classes.offset :] if classes.by_number else []
    return named[: len(classes.names)] + classes.names[len(named) :]


def _refusal(used: list[SharedSplit], request: DataRequest, notes: list[str]) -> str | None:
    doubts = [doubt for split in used for doubt in split.doubts]
    for split in used:
        key = "train_path" if split.role == TRAIN else "val_path"
        if absent := split.absent_shards:
            doubts.append(
                f"`train.{key}` names {_some(absent)}, which the dataset does not have. Add what "
                "is absent, or name the shards with a `*`."
            )
        unique = len(split.labels) > 0.9 * split.count > 0.9 * _FEW_SAMPLES
        if split.role == TRAIN and unique and split.numbered and not request.num_classes:
            doubts.append(
                f"{split.layout} gives {split.count:,} images {len(split.labels):,} different "
                f"labels, such as {min(split.labels)!r:.60}. Name the column of classes in "
                "`train.label_key`, or if these are the classes, set `train.num_classes`."
            )
    doubts = list(dict.fromkeys(doubts))
    if not doubts or request.resuming:
        notes += [f"as the job has a checkpoint, it goes on despite this: {d}" for d in doubts]
        return None
    more = [f"There are {len(doubts) - _MOST_DOUBTS:,} more."] * (len(doubts) > _MOST_DOUBTS)
    return "\n".join(doubts[:_MOST_DOUBTS] + more)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)


def _remarks(split: SharedSplit, classes: ClassMap, request: DataRequest) -> Iterator[str]:
    """What is odd about the labels, and may be a mistake."""
    labels = split.labels.keys()
    numbers = {whole_number(label) for label in labels}
    words = sorted(label for label in labels if whole_number(label) is None)
    from_one = not words and 1 in numbers and not numbers & {0, -1}
    if split.numbered and from_one and not request.label_offset and not split.class_names:
        yield "no label is 0; if the labels count from 1, set `train.label_offset: 1`"
    elif split.numbered and 0 < len(words) < len(labels) / 2:
        yield f"the label {words[0]!r} is no whole number, so all labels are taken for names"
    elif odd := next(
        (w for w in words if re.fullmatch(r"(?i)#?n/?a|nan|null|-|\?|#\w+[!?]", w)), None
    ):
        yield f"the label {odd!r} looks like a missing value, and is taken for a class"
    if len(classes.names) == 1 and not request.evaluate_only:
        yield f"all images are of one class, {classes.names[0]!r}, so there is nothing to learn"
    first: dict[str, str] = {}
    for name in classes.names:
        shown = "".join(c for c in name if unicodedata.category(c)[0] not in "CZ").casefold()
        if (other := first.setdefault(shown, name)) != name:
            yield f"the labels {other!r} and {name!r} are two classes"
            break
    else:
        if odd := next((w for w in words if re.search(r"[\x00-\x1f\u200b\ufffd]", w)), None):
            yield f"the label {odd!r} has a character that does not print"
    parts = ((w, re.split(r"\s*[ ,;|]\s*", w)) for w in words if split.numbered)
    if several := next((w for w, each in parts if len(each) > 1 and {*each} <= labels), None):
        yield f"the label {several!r} looks like several labels, and is taken for one class"


def _remarks_on_files(
    used: list[SharedSplit], findings: list[DatasetFindings], request: DataRequest
) -> Iterator[str]:
    for split in used:
        if split.shard_gaps and not split.absent_shards:
            yield f"going by the other shards' names, the dataset lacks {_some(split.shard_gaps)}"
    for pattern in request.choices.ignore:
        if not any(pattern in each.ignore_matched for each in findings):
            yield f"{pattern} in `train.ignore` matches nothing"


def _left_out(findings: list[DatasetFindings], spare: list[SharedSplit]) -> list[LeftOutFiles]:
    """Added up over the datasets and shares. A file that every share has counts on each."""
    found = [each for node in findings for each in node.left_out]
    reason = "samples of the {} split, which is not validated on"
    found += [LeftOutFiles(reason.format(each.role), str(each), each.count) for each in spare]
    tallies: dict[str, LeftOutFiles] = {}
    for each in found:
        tallies.setdefault(each.reason, dataclasses.replace(each, count=0)).count += each.count
    return sorted(tallies.values(), key=lambda each: (-each.count, each.reason))
