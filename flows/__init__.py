"""The three flows. Call them from your own flows, or deploy them with `prefect.yaml`."""

from nodestage.flows.prestaging import prestage
from nodestage.flows.sweeping import sweep
from nodestage.flows.training import train

__all__ = ["prestage", "sweep", "train"]
