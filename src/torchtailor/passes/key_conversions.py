"""Renames and fuses a checkpoint's tensors as transformers does when it loads them into a model."""

import copy
import functools
import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from torchtailor.runtime.forward_overrides import bare

Conversion = Callable[[Callable[[str], Tensor]], dict[str, Tensor]]
"""From a function that reads the checkpoint's tensors by key, to some of the model's by name."""


def conversions_for(model: nn.Module, keys: list[str]) -> tuple[dict[str, str], list[Conversion]]:
    """Return the key of each tensor that is stored as the model has it, and what computes the others."""
    package = sys.modules.get("transformers.modeling_utils")
    base: Any = getattr(model, "get_base_model", lambda: model)()
    if package is None or not isinstance(base, package.PreTrainedModel):
        return {key: key for key in keys}, []
    loading = importlib.import_module("transformers.core_model_loading")
    # The rules go by the names of classes, which FSDP2 changes.
    rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(
        bare(base)
    )
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    names = {without_adapters(name): tensor for name, tensor in base.state_dict().items()}
    renamed: dict[str, str] = {}
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, base.base_model_prefix, names)
        if name not in names:
            renamed.setdefault(key, key)
        elif pattern is None:
            renamed[name] = key
        else:
            parts[name][key] = pattern
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    return renamed, [functools.partial(_convert, base, by_pattern, *each) for each in parts.items()]


def without_adapters(name: str) -> str:
    """Return what a weight was called before peft wrapped its model."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _convert(
    model: Any,
    rules: Mapping[str, Any],
    name: str,
    patterns: Mapping[str, str],
    read: Callable[[str], Tensor],
) -> dict[str, Tensor]:
    rule = copy.deepcopy(rules[next(iter(patterns.values()))])
    for key, pattern in patterns.items():
        rule.add_tensor(name, key, pattern, functools.partial(read, key))
    results = rule.convert(name, model=model, config=model.config)
    return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}
