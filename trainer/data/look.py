"""`python -m nodestage.trainer.data.look FOLDER`: fail if nothing in it could be a sample.

The agent asks before it starts any rank. This opens no file, and stops at the first hope.
"""

from __future__ import annotations

import sys
from pathlib import Path

from nodestage.trainer.data.derived import Derived
from nodestage.trainer.data.splits import describe_contents
from nodestage.trainer.data.tree import Folder, Tree

NOTHING = 78


class _Untouched(Derived):
    def pulse(self, activity: str) -> None:
        pass


def _may_have_samples(folder: Folder) -> bool:
    if folder.is_tar or folder.images or folder.records:
        return True
    return any(map(_may_have_samples, folder.folders.values()))


if __name__ == "__main__":
    root = Tree(_Untouched(Path(sys.argv[1]))).root
    if not _may_have_samples(root):
        print(describe_contents(root))
        sys.exit(NOTHING)
