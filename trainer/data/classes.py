"""Maps labels to classes, alike for all splits and all nodes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from nodestage.errors import NodestageError
from nodestage.trainer.data import limits
from nodestage.trainer.data.samples import whole_number

# Numbers beyond this that leave most classes empty are identifiers, such as a taxon's.
_LARGEST_SPARSE = 1 << 15


@dataclass(frozen=True)
class ClassMap:
    names: list[str]
    offset: int
    by_number: bool  # whether label N is class N - offset

    @classmethod
    def of(
        cls, labels: Collection[str], numbered: bool, offset: int, count: int | None
    ) -> ClassMap:
        """Names are numbered in sorted order, as in torchvision. Numbers stay as they are."""
        numbers = _numbers(labels) if numbered else None
        if numbers is None:
            return cls(sorted(labels), offset, False)._with_room_for(count)
        least, most = min(numbers), max(numbers)
        if not offset and (least < 0 or most > max(_LARGEST_SPARSE, 2 * len(numbers), count or 0)):
            return cls(list(map(str, sorted(numbers))), 0, False)._with_room_for(count)
        if least < offset:
            raise NodestageError(
                f"The labels start at {least}, and `train.label_offset` is {offset}. It is the "
                "first class's label, and is taken off every label; lower it."
            )
        if most - offset >= limits.CLASSES:
            raise NodestageError(
                f"The label {most} passes the limit of {limits.CLASSES:,} classes. If the labels "
                "are identifiers, remove `train.label_offset`."
            )
        return cls(list(map(str, range(offset, most + 1))), offset, True)._with_room_for(count)

    def _with_room_for(self, count: int | None) -> ClassMap:
        if count is not None and count < len(self.names):
            raise NodestageError(
                f"The labels need {len(self.names)} classes, and `train.num_classes` is {count}. "
                "Raise it, or see `train.label_offset`."
            )
        more = range(len(self.names), count or 0)
        names = [str(n + self.offset) if self.by_number else f"unused {n}" for n in more]
        return ClassMap(self.names + names, self.offset, self.by_number)

    def classes_of(self, labels: Collection[str], numbered: bool) -> dict[str, int]:
        """The class of each label that has one.

        Where training has names and another split has numbers, these count in the sorted order.
        """
        known = {name: number for number, name in enumerate(self.names)}
        named = {label: known[label] for label in labels if label in known}
        if len(named) == len(labels) or _numbers(labels) is None:
            return named
        numbers = {label: whole_number(label) or 0 for label in labels}
        if _numbers(self.names):
            by_value = {whole_number(name): number for name, number in known.items()}
            return {label: by_value[n] for label, n in numbers.items() if n in by_value}
        classes = range(len(self.names) * numbered)
        return {
            label: n - self.offset for label, n in numbers.items() if n - self.offset in classes
        }


def _numbers(labels: Collection[str]) -> set[int] | None:
    numbers = {whole_number(label) for label in labels}
    return None if None in numbers else {number or 0 for number in numbers}
