"""What agents ask each other while they connect and stage, and what they answer."""

from __future__ import annotations

from dataclasses import dataclass

from nodestage.protocol.requests import Request


@dataclass(frozen=True)
class GetIndex(Request[int], name="index"):
    """Ask which of the job's nodes this is."""
