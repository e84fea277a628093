"""The job file: read, checked once, and frozen."""

from nodestage.spec.load import load_job, public_location
from nodestage.spec.models import Job

__all__ = ["Job", "load_job", "public_location"]
