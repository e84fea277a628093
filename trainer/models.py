"""Builds a model from its name, and loads its pretrained weights."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import importlib
import os
import sys
from typing import Any

from torch import nn

from nodestage.errors import NodestageError, TransientError
from nodestage.trainer.preprocessing import Preprocessing

_USUAL = Preprocessing(size=224)


def build_model(name: str, num_classes: int, image_size: int) -> nn.Module:
    prefix, colon, rest = name.partition(":")
    if not colon:
        return _torchvision(name, num_classes, image_size)
    if prefix == "timm":
        return _timm(rest, num_classes, image_size, pretrained=False)
    sys.path.insert(0, os.getcwd())  # `train.code`
    factory = getattr(_import(prefix.removesuffix(".py").replace("/", ".")), rest, None)
    if not callable(factory):
        raise NodestageError(f"{prefix} has no function {rest}. Correct `train.model`.")
    model = factory(num_classes=num_classes)
    if not isinstance(model, nn.Module):
        raise NodestageError(f"{name} returned {type(model).__name__}. Return a torch Module.")
    return model


def load_pretrained(model: nn.Module, name: str, num_classes: int, image_size: int) -> list[str]:
    """Load the published weights that fit the model, and return the layers that stay new.

    Only rank 0 needs to call it, as DDP sends its weights to the others.
    """
    try:
        if name.startswith("timm:"):
            source = _timm(name.removeprefix("timm:"), num_classes, image_size, pretrained=True)
        else:
            from torchvision import models

            source = models.get_model(name, weights="DEFAULT", progress=False)
    except NodestageError:
        raise
    except Exception as error:  # each of the libraries beneath has errors of its own
        raise TransientError(
            f"The weights of {name} cannot be fetched: {str(error).strip()[:400]}\n{_remedy(name)}"
        ) from None
    own, published = model.state_dict(), source.state_dict()
    fitting = {k: v for k, v in published.items() if k in own and own[k].shape == v.shape}
    put_weights(model, fitting, strict=False)
    new = {key.rpartition(".")[0] or key for key in own.keys() - fitting.keys()}
    config = getattr(source, "pretrained_cfg", {})
    if config.get("num_classes", num_classes) != num_classes:  # timm has already replaced it
        head = config.get("classifier") or "the head"
        new |= {head} if isinstance(head, str) else set(head)
    return sorted(new)


def _remedy(name: str) -> str:
    config = _timm_config(name.removeprefix("timm:")) if name.startswith("timm:") else {}
    if repository := config.get("hf_hub_id"):
        return f"Have them staged: add `weights: hf://{repository}` under `datasets`."
    return "The first node needs access to them, or a copy in TORCH_HOME, set in `train.env`."


def put_weights(model: nn.Module, weights: dict[str, Any], strict: bool = True) -> None:
    """Load weights into a model.

    If they do not state their layers' versions, which MNASNet requires, the model's are assumed.
    """
    versioned: Any = collections.OrderedDict(weights)
    stated = weights if hasattr(weights, "_metadata") else model.state_dict()
    versioned._metadata = getattr(stated, "_metadata", None)
    model.load_state_dict(versioned, strict=strict)


def model_preprocessing(name: str, pretrained: bool) -> Preprocessing:
    """The preprocessing that a model was published with, or else the usual one.

    No weights are fetched. Of a model that is not pretrained, only timm's normalisation is used.
    """
    if name.startswith("timm:"):
        config = _timm_config(name.removeprefix("timm:"))
        mean, std = config.get("mean", _USUAL.mean), config.get("std", _USUAL.std)
        normalised = dataclasses.replace(_USUAL, mean=tuple(mean), std=tuple(std))
        if not (pretrained and config):
            return normalised
        return dataclasses.replace(
            normalised,
            size=config["input_size"][-1],
            crop_fraction=config["crop_pct"],
            interpolation=config["interpolation"],
            squash=config["crop_mode"] == "squash",
        )
    if not pretrained:
        return _USUAL
    from torchvision import models

    preset = models.get_model_weights(_known_to_torchvision(name)).DEFAULT.transforms()
    return Preprocessing(
        size=preset.crop_size[0],
        mean=tuple(preset.mean),
        std=tuple(preset.std),
        crop_fraction=preset.crop_size[0] / preset.resize_size[0],
        interpolation=preset.interpolation.value,
    )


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


def _timm_config(name: str) -> dict[str, Any]:
    timm = _import("timm")
    source, own_name = timm.models.parse_model_name(name)
    if source:  # such as hf-hub:
        return dict(timm.create_model(name).pretrained_cfg)
    if not timm.is_model(own_name):
        guess = difflib.get_close_matches(own_name, timm.list_models(), 1, 0.0)[0]
        raise NodestageError(f"timm has no model {own_name}. Did you mean {guess}?")
    try:
        config = timm.models.get_pretrained_cfg(own_name)
    except RuntimeError:
        tagged = timm.list_pretrained(f"{own_name.partition('.')[0]}.*")
        raise NodestageError(
            f"timm has no weights {own_name}. Choose from {', '.join(tagged[:12])}."
        ) from None
    return config.to_dict() if config else {}


def _timm(name: str, num_classes: int, image_size: int, pretrained: bool) -> nn.Module:
    config = _timm_config(name)
    if pretrained and not any(config.get(key) for key in ("hf_hub_id", "url", "file")):
        raise NodestageError(f"timm has no weights for {name}. Remove `train.pretrained`.")
    resized = config.get("fixed_input_size") and config["input_size"][-1] != image_size
    options = {"img_size": image_size} if resized else {}
    model: nn.Module = _import("timm").create_model(
        name, pretrained=pretrained, num_classes=num_classes, **options
    )
    return model


def _known_to_torchvision(name: str) -> str:
    from torchvision import models

    known = models.list_models(module=models)
    if name.lower() not in known:
        guess = difflib.get_close_matches(name.lower(), known, 1, 0.0)[0]
        raise NodestageError(f"torchvision has no classifier {name}. Did you mean {guess}?")
    return name.lower()


def _torchvision(name: str, num_classes: int, image_size: int) -> nn.Module:
    from torchvision import models

    name, options = _known_to_torchvision(name), dict[str, Any]()
    if name.startswith("vit_"):
        options = {"image_size": image_size}
    elif name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True, "transform_input": True}
    model: nn.Module = models.get_model(name, num_classes=num_classes, **options)
    return model


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())


def has_other_state(model: nn.Module) -> bool:
    """Whether training may change buffers that it also reads, as spectral normalisation does."""
    return any(
        buffer.is_floating_point()
        for layer in model.modules()
        if not isinstance(layer, nn.modules.batchnorm._BatchNorm)
        for buffer in layer.buffers(recurse=False)
    )
