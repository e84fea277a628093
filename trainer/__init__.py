"""The built-in image classifier: DALI feeds DDP. To the rest of nodestage it is one more script.

`ImageLoader` is public: it gives a loop of your own the same feed. See docs/loader.md.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nodestage.trainer.image_loader import ImageLoader

__all__ = ["ImageLoader"]


def __getattr__(name: str) -> Any:
    if name != "ImageLoader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nodestage.trainer.image_loader import ImageLoader  # not before: it imports torch

    return ImageLoader
