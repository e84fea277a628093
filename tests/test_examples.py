"""The examples that CI cannot run are at least checked against the code that they show."""

import ast
import importlib
import re
import shlex

import pytest

from nodestage.cli.arguments import build_parser
from nodestage.control.dry_run import describe
from nodestage.control.plan import plan_training
from nodestage.spec import load_job
from support import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]


def blocks(languages):
    text = "\n".join(page.read_text() for page in sorted(PAGES))
    return re.findall(rf"(?ms)^```(?:{languages})\n(.*?)^```", text)


@pytest.mark.parametrize("job", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda p: p.parent.name)
def test_each_job_plans_and_ships_the_script_that_it_runs(job):
    ranks = describe(plan_training(load_job(str(job), training=True)))["ranks"]
    scripts = {word for rank in ranks for word in rank["command"] if word.endswith(".py")}
    assert ranks and all((job.parent / script).is_file() for script in scripts)


def test_every_command_that_is_shown_parses():
    lines = "\n".join(blocks("sh|bash")).replace("\\\n", " ").splitlines()
    shown = [found[1] for line in lines if (found := re.match(r"(?:\S+/)?nodestage (.*)", line))]
    assert len(shown) > 5
    for command in shown:
        build_parser().parse_args(shlex.split(re.split(r" [|>&]", command)[0], comments=True))


def test_all_python_parses_and_imports_only_names_that_exist():
    sources = [*blocks("python"), *(path.read_text() for path in ROOT.glob("examples/*/*.py"))]
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    ours = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("nodestage")]
    assert ours
    for node in ours:
        assert all(hasattr(importlib.import_module(node.module), n.name) for n in node.names)
