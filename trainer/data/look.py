"""`python -m nodestage.trainer.data.look FOLDER`: fail if nothing in it could be a sample.

The agent asks before it starts any rank. This stops at the first file that may be one.
"""

from __future__ import annotations

import sys
from pathlib import Path

from nodestage.trainer.data.derived import Derived
from nodestage.trainer.data.formats import describe_contents
from nodestage.trainer.data.tree import Folder, Tree

NOTHING = 78


def _may_have_samples(folder: Folder) -> bool:
    if folder.is_tar or folder.images or folder.records:
        return True
    parquet = any(name.lower().endswith(".parquet") for name in folder.other_names())
    return parquet or any(map(_may_have_samples, folder.folders.values()))


if __name__ == "__main__":
    root = Tree(Derived(Path(sys.argv[1]))).root
    if not _may_have_samples(root):
        print(describe_contents(root))
        sys.exit(NOTHING)
