"""From a request to a step: find the model's source, build the model, and give it inputs."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchtailor.errors import InputError
from torchtailor.passes.own_checkpointing import switch_on
from torchtailor.sources import decoding, diffusion, hub, transformer_inputs, user_code, vision
from torchtailor.sources.inputs import Feed, given_inputs
from torchtailor.sources.lora import add_adapter, add_lora
from torchtailor.sources.quantization import quantize
from torchtailor.sources.request import Request, explained
from torchtailor.sources.step import SourcedStep
from torchtailor.sources.weightless import drop_weights

# The first pattern that matches MODEL names its source.
_SOURCES: dict[str, Callable[[Request], SourcedStep]] = {
    r"(?is)\s*(https?|hf)://.*": hub.from_config,
    r"(?i)timm:.*": vision.from_timm,
    r"(?i)torchvision:.*": vision.from_torchvision,
    r"(?i).*\.pt2": user_code.from_exported,
    r".*\.py(:[\w.]*)?": user_code.from_file,
    r"[\w.]+:[\w.]+": user_code.from_module,
    r"(?s).*": hub.from_config,
}

# By the package that defines the model's class, or one of its bases. Each sets the step's inputs if it can.
_INFERENCE: dict[str, Callable[[Feed], None]] = {
    "transformers": transformer_inputs.infer,
    "peft": transformer_inputs.infer,
    "diffusers": diffusion.infer,
    "timm": vision.infer_timm,
    "torchvision": vision.infer_torchvision,
}


def build_step(request: Request) -> SourcedStep:
    """The model is on `meta` unless the request is for a real one. Its weights are never pretrained."""
    source = next(source for pattern, source in _SOURCES.items() if re.fullmatch(pattern, request.model))
    if request.revision and source is not hub.from_config:
        raise hub.no_revisions(request)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with explained(f"Cannot build {request.model}"):
            step = source(request)
            if not request.real and step.job is None:  # a job's optimizers hold its weights
                drop_weights(step.model)
        with explained(f"Cannot make inputs for {request.model}"):
            _add_inputs(Feed(step, request))
        with explained(f"Cannot quantise {request.model}"):
            quantize(step, request)
        if request.checkpointing is not None:
            _checkpoint(step, request.checkpointing)
        if step.adapter:
            with explained(f"Cannot add the adapter {request.model}"):
                add_adapter(step, step.adapter, request)
        if request.lora:  # Last, since peft's wrapper hides the signature of forward.
            with explained(f"Cannot add LoRA to {request.model}"):
                add_lora(step, request.lora, request.real)
    step.name, step.has_own_weights = request.model, source.__module__ == user_code.__name__
    step.variations += _variations(request)
    step.options = dict(request.options)
    if autocast := step.options.get("autocast"):
        step.options["autocast"] = getattr(torch, autocast)
    return step


def _checkpoint(step: SourcedStep, keywords: Mapping[str, Any]) -> None:
    """Turn on a model's own gradient checkpointing, by whichever name its library has for that."""
    if keywords and not hasattr(step.model, "gradient_checkpointing_enable"):
        raise InputError("--reentrant applies only to a transformers model.")
    if switch_on(step.model, keywords):
        return
    raise InputError(
        f"{type(step.model).__name__} has no gradient checkpointing of its own, so --checkpointing does not "
        "apply. `torchtailor checkpoint` plans some for any model."
    )


def _variations(request: Request) -> list[str]:
    changes = (
        *(f"{key}={json.dumps(value)}" for key, value in request.settings.items()),
        request.attention and f"{request.attention.removesuffix('_attention_2')} attention",
        request.lora and f"LoRA rank {request.lora.rank}",
        request.checkpointing is not None and "gradient checkpointing",
        request.revision and f"revision {request.revision}",
        request.cache and f"{request.cache:,} tokens cached",
    )
    return [change for change in changes if isinstance(change, str)]


def _add_inputs(feed: Feed) -> None:
    step, request = feed.step, feed.request
    if request.inputs:
        given_inputs(feed)
        return
    if request.cache:
        decoding.infer(feed)
        return
    if step.args or step.kwargs or step.job is not None:
        return
    packages = (cls.__module__.partition(".")[0] for cls in type(step.model).__mro__)
    if infer := next((_INFERENCE[package] for package in packages if package in _INFERENCE), None):
        with contextlib.suppress(AttributeError):  # Its config lacks the usual names for sizes.
            infer(feed)
    if not (step.args or step.kwargs):
        raise InputError(
            f"Cannot infer the inputs of {type(step.model).__name__}.forward({', '.join(feed.parameters)}). "
            "Give each as --input [NAME=]SHAPE[:DTYPE], like --input 2x3x224x224."
        )
    if request.seq and not feed.used_seq:
        raise InputError(
            f"{request.model} takes no sequence, so --seq does not apply. Use --input for sizes."
        )
