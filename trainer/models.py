"""From a model's name to the model."""

from __future__ import annotations

import difflib
import importlib
import os
import sys
from typing import Any

from torch import nn

from nodestage.errors import NodestageError


def build_model(name: str, num_classes: int, image_size: int, pretrained: bool) -> nn.Module:
    """Only rank 0 asks for `pretrained` weights: DDP hands them to the others."""
    prefix, colon, rest = name.partition(":")
    if not colon:
        return _torchvision(name, num_classes, image_size, pretrained)
    if prefix == "timm":
        model = _import("timm").create_model(rest, pretrained=pretrained, num_classes=num_classes)
    else:
        sys.path.insert(0, os.getcwd())  # `train.code`
        factory = getattr(_import(prefix.removesuffix(".py").replace("/", ".")), rest, None)
        if not callable(factory):
            raise NodestageError(f"{prefix} has no function {rest}. Correct `train.model`.")
        model = factory(num_classes=num_classes)
    if not isinstance(model, nn.Module):
        raise NodestageError(f"{name} returned {type(model).__name__}. Return a torch Module.")
    return model


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise NodestageError(
            f"`train.model` needs the module {module}. Install it for {sys.executable}, "
            "or ship it with `train.code`."
        ) from None


def _torchvision(name: str, num_classes: int, image_size: int, pretrained: bool) -> nn.Module:
    from torchvision import models

    known = models.list_models(module=models)
    if name.lower() not in known:
        guess = difflib.get_close_matches(name.lower(), known, 1, 0.0)[0]
        raise NodestageError(f"torchvision has no classifier {name}. Did you mean {guess}?")
    options: dict[str, Any] = {}
    if name.lower().startswith("vit_"):
        options = {"image_size": image_size}
    elif name.lower() in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True, "transform_input": True}
    model: nn.Module = models.get_model(name, num_classes=num_classes, **options)
    if pretrained:
        published = models.get_model_weights(name).DEFAULT.get_state_dict(progress=False)
        own = model.state_dict()
        fitting = {k: v for k, v in published.items() if k in own and own[k].shape == v.shape}
        model.load_state_dict(fitting, strict=False)
    return model


def normalisation(model: nn.Module) -> dict[str, Any]:
    """The mean and deviation that a timm model states. Others take ImageNet's."""
    config = getattr(model, "pretrained_cfg", {})
    return {key: tuple(config[key]) for key in ("mean", "std") if key in config}


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())
