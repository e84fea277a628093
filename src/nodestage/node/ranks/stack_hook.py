"""Copied to `sitecustomize.py` on the ranks' PYTHONPATH, so that they can be asked where they are.

The handler is in C and needs no GIL, so it answers from within a collective too. The signal is one
that is otherwise ignored. This runs under a script's own Python, so it uses no recent syntax.
"""

import os
import sys

try:
    import faulthandler
    import importlib.machinery
    import importlib.util
    import signal

    _here = os.path.dirname(os.path.abspath(__file__))
    _stacks = os.open(os.path.join(_here, "stacks"), os.O_WRONLY | os.O_APPEND)
    faulthandler.register(signal.SIGURG, _stacks)
except (ImportError, OSError, RuntimeError):
    pass
else:
    # The site's own file of this name must still run.
    _others = [path for path in sys.path if os.path.abspath(path) != _here]
    _theirs = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
    if _theirs and _theirs.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(_theirs)
        _theirs.loader.exec_module(sys.modules["sitecustomize"])
