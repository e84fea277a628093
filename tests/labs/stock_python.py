"""Make a Python like a stock training image's: torch, torchvision and DALI, and nothing of ours.

Its packages are links to this interpreter's. Usage: stock_python.py FOLDER
"""

import re
import sys
import sysconfig
import venv
from pathlib import Path

OURS = re.compile(r"nodestage|prefect|pydantic|obstore|fsspec|kubernetes|__editable__|.*\.pth$")

folder, packages = Path(sys.argv[1]), Path(sysconfig.get_path("purelib"))
venv.create(folder, clear=True, symlinks=True)
for package in packages.iterdir():
    if not OURS.match(package.name):
        (folder / packages.relative_to(sys.prefix) / package.name).symlink_to(package)
