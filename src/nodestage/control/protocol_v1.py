"""Speaking to the agents of protocol 1, whose job may still be running after an upgrade.

They know some steps and fields by other names. Nothing else in the flow has to tell them apart.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nodestage.protocol import steps
from nodestage.protocol.codec import Json
from nodestage.protocol.mailbox import Message

_NAMES: dict[type[steps.Step[Any]], str] = {
    steps.Configure: "hello",
    steps.SetPeers: "settle",
    steps.InspectOutput: "inspect",
    steps.ReadHistory: "gather",
    steps.WriteReport: "publish",
}
# These agents would never answer these steps, except those that they list in their probe.
_LATER_STEPS = (steps.Pin, steps.ReadHistory, steps.WriteReport, steps.StageAll)


def translate_message(step: steps.Step[Any], message: Message) -> Message:
    match step:
        case steps.GetStatus():
            return replace(message, step="hello" if step.following else "goodbye", args={})
        case steps.KeepAlive():
            return replace(message, step="ping" if step.following else "stay", args={})
        case steps.ClaimOutput():
            args = {key: message.args[key] for key in ("place", "datasets")}
            return replace(message, step="begin", args=args)
        case steps.AwaitResult():
            return replace(message, args={})
        case steps.Deliver() | steps.GetStacks():
            return replace(message, args={"request": message.id})
    return replace(message, step=_NAMES.get(type(step), step.name))


def translate_reply(step: steps.Step[Any], value: Any) -> Any:
    match step:
        case steps.GetStatus() | steps.Configure():
            renamed = {"token_digest": value["edition"], "finished": value["spent"]}
            return {**value, **renamed, "activity": _activity(value.get("standing"))}
        case steps.Clean():
            return None
    return value


def _activity(standing: Json | None) -> Json | None:
    if standing is None:
        return None
    coordinator = None
    if "attempt" in standing:
        renamed = {"not_uploaded": standing["undrained"], "upload_error": standing["trouble"]}
        coordinator = standing | renamed
    progress = standing["progress"] and {"kind": "progress", **standing["progress"]}
    return {"state": standing["state"], "progress": progress, "coordinator": coordinator}


def unknown_steps(probe: Json) -> frozenset[type[steps.Step[Any]]]:
    """Return the steps that the agent which sent this probe does not have."""
    known = probe.get("steps", ())
    return frozenset(kind for kind in _LATER_STEPS if _NAMES.get(kind, kind.name) not in known)
