"""Describing what a run would train with, for its attempts' records."""

from __future__ import annotations

import contextlib
import subprocess

from nodestage.clusters.usercode import Code
from nodestage.control.plan import Plan
from nodestage.protocol.codec import digest
from nodestage.protocol.setup import CodeVersion, Setup
from nodestage.spec.recipe import RecipeKeys
from nodestage.spec.requirements import packages_in
from nodestage.system.redaction import Scrubber, is_secret_name

_MOST_FILES = 500


def setup_of(plan: Plan) -> Setup:
    train, request = plan.job.train, plan.request
    assert train
    scrub = Scrubber(request.secrets.values()).text
    # A number is no secret, even under a name such as MAX_TOKENS.
    plain = {
        name: value
        for name, value in train.env.items()
        if scrub(value) == value and (value.isdigit() or not is_secret_name(name))
    }
    settings = set() if train.command else set(RecipeKeys.model_fields)
    return Setup(
        nodes={node.name: node.ranks for node in request.job.nodes},
        code=_version(request.code, request.job.timing.quick_call_s) if request.code else None,
        params={name: scrub(value) for name, value in train.params.items()},
        settings=train.model_dump(mode="json", include=settings, warnings=False),
        env={name: digest(value, 8) for name, value in plain.items()},
        requirements=packages_in(train.requirements),
    )


def _version(code: Code, limit_s: float) -> CodeVersion:
    files, commit = code.contents(), None
    if code.store.is_local:
        git = ["git", "--no-optional-locks", "-C", code.store.url]
        command = [*git, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(command, capture_output=True, text=True, timeout=limit_s)
            commit = done.stdout.strip() or None
    return CodeVersion(digest(files), files if len(files) <= _MOST_FILES else {}, commit)
