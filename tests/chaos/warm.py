"""Imported once by the process that all commands are forked from, which spares each its imports."""

import importlib
import os
import signal
import sys
import tempfile

from nodestage import cli
from nodestage.clusters.bundle import build_bundle
from support.preloaded import preload

preload(flows=True)
_ = build_bundle().packed


def command_line(arguments, env, folder, stem):
    """As `nodestage ARGUMENTS >STEM.json 2>STEM.log` in a terminal of its own."""
    import prefect.context

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.update(env)
    tempfile.tempdir = None
    for fd, suffix in ((1, "json"), (2, "log")):
        os.dup2(os.open(f"{stem}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), fd)
    prefect.context.GLOBAL_SETTINGS_CONTEXT = prefect.context.root_settings_context()
    code = cli.main(arguments)
    importlib.import_module("prefect.logging.handlers").APILogWorker.drain_all(timeout=10)
    sys.exit(code)
