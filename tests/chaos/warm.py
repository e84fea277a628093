"""Imported once by the process that all commands are forked from, which spares each its imports."""

import contextlib
import gc
import importlib
import os
import pkgutil
import signal
import sys
import tempfile

import prefect.context
import pydantic

from nodestage import cli
from nodestage.clusters.bundle import build_bundle

for _name in (
    *("nodestage.flows", "nodestage.cli.commands", "nodestage.cli.prefect_run", "httpcore", "h11"),
    *("prefect.flow_engine", "prefect.task_engine", "prefect.artifacts", "prefect.events.worker"),
    *("prefect.logging.handlers", "anyio._backends._asyncio", "nodestage.stores.s3_options"),
    *("fastapi.encoders", "websockets.asyncio.client", "prefect.events.clients"),
):
    importlib.import_module(_name)
for _module in pkgutil.iter_modules(importlib.import_module("prefect.client.schemas").__path__):
    for _model in vars(importlib.import_module(f"prefect.client.schemas.{_module.name}")).values():
        with contextlib.suppress(Exception):
            if issubclass(_model, pydantic.BaseModel):
                _model.model_rebuild()
_ = build_bundle().packed
gc.freeze()


def command_line(arguments, env, folder, stem):
    """As `nodestage ARGUMENTS >STEM.json 2>STEM.log` in a terminal of its own."""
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
