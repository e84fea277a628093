"""A node's staging in this very process: far quicker than an agent, where none is needed."""

import json

from nodestage.control.plan import plan_upkeep
from nodestage.node.context import Context
from nodestage.node.handlers import Handlers
from nodestage.protocol.codec import decode, encode
from nodestage.protocol.mailbox import JOURNAL
from nodestage.protocol.steps import Stage
from nodestage.spec import load_job


def step_inline(project, step):
    """One step of the first node. What it said is left in `project.notices`."""
    request = plan_upkeep(load_job(str(project.file), training=False), "stage").request
    node, journal = request.job.nodes[0].name, project.notes / JOURNAL
    journal.write_bytes(b"")
    context = Context(project.notes, request.job, node, "127.0.0.1", "run-0", request.secrets)
    steps = Handlers(context)
    try:
        return decode(step.reply_type, encode(steps.perform(step)))
    finally:
        steps.clean(drop=False)
        context.journal.flush()
        events = map(json.loads, journal.read_bytes().splitlines())
        project.notices = [event["text"] for event in events if event["kind"] == "notice"]


def stage_inline(project, name="data"):
    return step_inline(project, Stage(name))


def stage_file(project, name, content, **keys):
    (project.folder / name).write_bytes(content)
    return stage_inline(project.dataset(name, **keys))
