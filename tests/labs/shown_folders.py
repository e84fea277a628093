"""Print the folders that a lab's nodes must see to run this interpreter, joined by colons."""

import sys
from pathlib import Path

root = Path(__file__).absolute().parents[2]
packages = [Path(entry) for entry in sys.path if entry.endswith("site-packages")]
shown = [Path("/usr")]  # every node has it
for folder in (root, Path(sys.base_prefix), *packages):
    if not any(map(folder.is_relative_to, shown)):
        shown.append(folder)
print(*shown[1:], sep=":")
