"""A process that imports nodestage once, and forks a command for each request: see `forking.py`.

python preloaded.py SOCKET_FD [flows]
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import sys

_FOR_FLOWS = (
    *("nodestage.flows", "httpcore", "h11", "anyio._backends._asyncio"),
    *("prefect.flow_engine", "prefect.task_engine", "prefect.artifacts", "prefect.events.worker"),
    *("prefect.logging.handlers", "prefect.events.clients", "nodestage.stores.s3_options"),
    *("fastapi.encoders", "websockets.asyncio.client"),
)


def preload(flows):
    """Do what every command, or every flow, would do before its own work."""
    from nodestage.clusters.bundle import build_bundle

    importlib.import_module("nodestage.cli.commands")
    if flows:
        importlib.import_module("nodestage.cli.prefect_run")._configure()
        for name in _FOR_FLOWS:
            importlib.import_module(name)
        _build_models()
    build_bundle()
    gc.freeze()


def _build_models():
    import prefect.client.schemas
    import pydantic

    for module in pkgutil.iter_modules(prefect.client.schemas.__path__):
        for model in vars(
            importlib.import_module(f"prefect.client.schemas.{module.name}")
        ).values():
            with contextlib.suppress(Exception):
                if issubclass(model, pydantic.BaseModel):
                    model.model_rebuild()


def _next_request(requests):
    """Return a request and its descriptors, each time in a new child. Exit when the tests end."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, fds, *_ = socket.recv_fds(requests, 1 << 20, 3)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return json.loads(message), fds
        for fd in fds:
            os.close(fd)


def _become_command(arguments, folder, stdout, stderr, status):
    """Return in the command's process. Its parent stays only to pass on the exit code."""
    if pid := os.fork():
        os.close(stdout)
        with contextlib.suppress(OSError):
            os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    os.chdir(folder)
    sys.path.insert(0, folder)
    sys.argv[1:] = arguments
    os.write(status, b"%d" % os.getpid())
    for fd in (stdout, stderr, status):
        os.close(fd)


if __name__ == "__main__":
    gc.set_threshold(50_000)
    preload(flows="flows" in sys.argv)
    with socket.socket(fileno=int(sys.argv[1])) as requests:
        request, fds = _next_request(requests)
    _become_command(*request, *fds)
    runpy.run_module("nodestage", run_name="__main__", alter_sys=True)
