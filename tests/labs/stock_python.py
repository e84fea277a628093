"""Make a Python like a stock training image's: torch, torchvision and DALI, and nothing of ours.

Its packages are links to this interpreter's. Usage: stock_python.py FOLDER
"""

import re
import sys
import sysconfig
import venv
from pathlib import Path

OURS = re.compile(r"nodestage|prefect|pydantic|obstore|fsspec|kubernetes|__editable__|.*\.pth$")

folder = Path(sys.argv[1])
venv.create(folder, clear=True, symlinks=True)
links = folder / Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
package_folders = [Path(entry) for entry in sys.path if entry.endswith("site-packages")]
packages = {path.name: path for each in reversed(package_folders) for path in each.iterdir()}
for name, package in packages.items():
    if not OURS.match(name):
        (links / name).symlink_to(package)
