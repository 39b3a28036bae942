"""What the sweep asks of one architecture. Each check gives a status and a detail."""

import contextlib
import inspect
import re

import torch
import transformers
from torch import nn

import torchtailor as tt
from sweep.catalogue import BATCH, TOKENS
from sweep.shrinking import shrunk_config
from torchtailor.sources.weightless import weightless

MOST_REAL_PARAMETERS, MOST_TOKENS = 600_000_000, 4096
MOST_SHRUNK_FLOPS, MOST_SHRUNK_PARAMETERS = 15e9, 30_000_000
WITH_SCRATCH = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LSTM)
SHRUNK_TOKENS, SHRUNK_BATCH = 128, 4
ACTIVATIONS_KEPT = 0.6


def estimate(architecture):
    """Short sequences first. A few models train only at the length that they were made for."""
    excuses = []
    for seq in _lengths(architecture):
        try:
            uncounted = architecture.step(seq=seq).run(tt.estimate).uncounted
        except Exception as error:
            excuses.append(_plain_failure(architecture, seq, _cause(error)) or ("failed", describe(error)))
            if excuses[-1][0] == "does not build":
                break
        else:
            return ("failed", f"uncounted: {', '.join(uncounted)}") if uncounted else ("passed", "")
    return next((excuse for excuse in excuses if excuse[0] == "failed"), excuses[0])


def _lengths(architecture):
    yield architecture.seq
    if architecture.seq:
        longest = getattr(architecture.default_config(), "max_position_embeddings", 0)
        if TOKENS < longest <= MOST_TOKENS:
            yield longest


def describe(error):
    return f"{type(error).__name__}: {error}"


def _cause(error):
    """What failed, whatever the sizes were."""
    while error.__cause__ is not None:
        error = error.__cause__
    return type(error), re.sub(r"\d+", "", str(error))


def _plain_failure(architecture, seq, cause):
    """A real run without torchtailor. Only the same error counts, since shrinking can cause others."""
    if not architecture.model_type:
        return None
    for narrow in (True, False):
        stage = "does not build"
        try:
            cls, config = getattr(transformers, architecture.name), architecture.default_config()
            config = shrunk_config(config, narrow)
            if _parameters(cls, config) > MOST_REAL_PARAMETERS:
                continue
            model = cls(config).train()
            stage = "does not run"
            model(**_plain_inputs(model, seq)).loss.backward()
        except Exception as error:
            if _cause(error) == cause and not (stage == "does not run" and _asks_for_input(cls, error)):
                return stage, describe(error)
    return None


def _asks_for_input(cls, error):
    """Then it may well run with inputs that we failed to infer."""
    return bool(set(re.findall(r"\w+_\w+", str(error))) & inspect.signature(cls.forward).parameters.keys())


def _parameters(cls, config):
    with contextlib.suppress(Exception), weightless():
        return sum(parameter.numel() for parameter in cls(config).parameters())
    # It will not build for real either. Narrow layers keep that attempt cheap.
    return 0 if getattr(config.get_text_config(), "hidden_size", 0) <= 1024 else float("inf")


def _plain_inputs(model, seq):
    if model.main_input_name == "pixel_values":
        return {
            "pixel_values": torch.rand(BATCH, 3, 224, 224),
            "labels": torch.zeros(BATCH, dtype=torch.int64),
        }
    ids = torch.randint(5, 100, (BATCH, seq or TOKENS))
    decoded = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return {"input_ids": ids, "labels": ids, **decoded}


class NotShrunk(Exception):
    """The generic way of shrinking does not suit this architecture."""


def _shrunk(architecture):
    """A step that can really run, and its estimate from the same request without weights."""
    try:
        config = shrunk_config(architecture.default_config()) if architecture.model_type else None
        sizes = {"batch": SHRUNK_BATCH, "seq": SHRUNK_TOKENS} if architecture.seq else {}
        estimated = architecture.step(config, **sizes).run(tt.estimate)
    except Exception as error:
        raise NotShrunk(describe(error)) from error
    if estimated.flops.total > MOST_SHRUNK_FLOPS or estimated.params > MOST_SHRUNK_PARAMETERS:
        raise NotShrunk(f"it has {estimated.params:,} parameters and takes {estimated.flops.total:.1e} FLOPs")
    return architecture.step(config, **sizes, real=True), estimated


def peak(architecture):
    step, estimated = _shrunk(architecture)
    error = estimated.memory.peak / step.run(tt.measure, warmup=0, repeat=1).memory.peak - 1
    tolerance = 0.03 if any(isinstance(module, WITH_SCRATCH) for module in step.model.modules()) else 0.01
    return "passed" if abs(error) <= tolerance else "failed", f"{error:+.2%}"


def fit(architecture):
    """Activation memory is what the peak holds beyond weights, their gradients and the inputs."""
    step, estimated = _shrunk(architecture)
    model, memory = step.model, estimated.memory
    gradients = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    fixed = memory.parameters + memory.buffers + memory.inputs + gradients
    if memory.peak < 1.25 * fixed:
        raise NotShrunk("weights and gradients are over 80% of its peak")
    budget = fixed + int(ACTIVATIONS_KEPT * (memory.peak - fixed))
    real = step.run(tt.fit, budget=budget).verify(model, step.args, step.kwargs).peak
    return "passed", f"{(real - fixed) / (memory.peak - fixed):.0%} of the activation memory"
