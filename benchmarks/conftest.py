"""Benchmarks borrow the tests' servers and labs. They record figures, and assert only exactness."""

import json
import os
import runpy
import statistics
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RESULTS = HERE / "results.json"
REPEATS = int(os.environ.get("REPEATS", "3"))

_shared = runpy.run_path(str(HERE.parent / "tests/conftest.py"))
globals().update({name: _shared[name] for name in ("state", "project", "web", "api")})


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    from support.servers import seaweed_server

    with seaweed_server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


class Figures:
    def __init__(self):
        self.found = {}

    def note(self, name, value):
        self.found.setdefault(name, []).append(round(value, 4))

    def race(self, runners, before=lambda: None, repeats=REPEATS):
        """In turn, so that a noisy minute hurts all alike. A runner may return its own seconds."""
        for _ in range(repeats):
            for name, run in runners.items():
                before()
                os.sync()
                began = time.perf_counter()
                seconds = run()
                self.note(name, seconds or time.perf_counter() - began)


@pytest.fixture
def figures(request):
    figures = Figures()
    yield figures
    if figures.found:
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        results[request.node.name.removeprefix("test_")] = figures.found
        lines = (f" {json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results))
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        medians = {name: statistics.median(values) for name, values in figures.found.items()}
        print(f"\n{request.node.name}: {medians}")
