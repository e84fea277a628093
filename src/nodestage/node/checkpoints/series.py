"""What earlier saves have shown of each series, which is what the next is measured against."""

from __future__ import annotations

from collections import Counter, defaultdict

from nodestage.node.checkpoints.saves import Save
from nodestage.node.checkpoints.shapes import Comparison, compare, least_of
from nodestage.protocol.checkpoints import Priority, Shape, Trust

_USUAL_OF = 2  # saves


class SeriesHistory:
    def __init__(self) -> None:
        self.missed: Counter[str] = Counter()  # saves in a row that were gone before their snapshot
        self.restless: set[str] = set()  # series of which a whole save was, so none is to wait
        self._accepted: dict[str, list[Save]] = defaultdict(list)  # the last few, oldest first
        self._confirmed: dict[str, list[Save]] = defaultdict(list)

    def accept(self, save: Save) -> None:
        """Measure later saves against this one. They are like it only if it is whole."""
        tables = (
            [self._accepted, self._confirmed] if save.trust is Trust.WHOLE else [self._accepted]
        )
        for table in tables:
            for series in save.series:
                saves = sorted({*table[series], save}, key=lambda each: each.number)
                table[series] = saves[-_USUAL_OF - 1 :]

    def _others(self, table: dict[str, list[Save]], save: Save) -> list[list[Save]]:
        found = ([each for each in table[series] if each is not save] for series in save.series)
        return [saves for saves in found if saves]

    def _last_shapes(self, save: Save) -> list[list[Shape]]:
        found = (
            [each.shape for each in saves[-_USUAL_OF:]]
            for saves in self._others(self._accepted, save)
        )
        return [[shape for shape in last if shape.gang == last[-1].gang] for last in found]

    def usual_shapes(self, save: Save) -> list[Shape]:
        """Return, for each series of a save that has a past, what its last saves all had."""
        return [least_of(last) for last in self._last_shapes(save)]

    def compare(self, save: Save) -> Comparison:
        shapes = self._last_shapes(save)
        found = (compare(save.shape, least_of(last), is_habit=len(last) > 1) for last in shapes)
        return max(found, key=lambda each: each.shortfall, default=Comparison())

    def priority_so_far(self, save: Save) -> Priority:
        earlier = (each for saves in self._others(self._accepted, save) for each in saves)
        return max((each.priority for each in earlier), default=Priority.NEVER)

    def confirmed_shapes(self, save: Save) -> list[Shape]:
        last = (saves[-1].shape for saves in self._others(self._confirmed, save))
        return [shape for shape in last if shape.gang == save.shape.gang]

    def is_outdated(self, save: Save) -> bool:
        """Return whether each of its series has a newer save that is known to be whole."""
        newest = (self._confirmed[series][-1:] for series in save.series)
        return all(saves and saves[0].number > save.number for saves in newest)

    def recurs(self, save: Save) -> bool:
        """Return whether the script saves this series again and again, and not once at its end."""
        earlier = (each for saves in self._others(self._accepted, save) for each in saves)
        return any(not each.is_restored for each in earlier)
