"""The architectures of the installed libraries, and a training step for each."""

import dataclasses
import tempfile
from pathlib import Path

import timm
import torchvision
import transformers
from transformers.models.auto import modeling_auto

from torchtailor.sources.build import build_step
from torchtailor.sources.request import Request

BATCH, TOKENS = 2, 32
TASKS = {
    "causal-lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked-lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image-classification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    group: str
    name: str
    model_type: str | None = None
    """For a class of transformers."""

    @property
    def seq(self):
        return TOKENS if self.model_type and self.group != "image-classification" else None

    def default_config(self):
        cls = getattr(transformers, self.name).config_class or transformers.CONFIG_MAPPING[self.model_type]
        config = cls()
        config.architectures = [self.name]
        return config

    def step(self, config=None, **request):
        """The step that the command line builds from this architecture's name or config file."""
        request = {"batch": BATCH, "seq": self.seq, "options": {"train": True}, **request}
        if not self.model_type:
            return build_step(Request(self.name, **request))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text((config or self.default_config()).to_json_string(False))
            return build_step(Request(folder, **request))


def architectures():
    """A class that serves two tasks is listed under the first."""
    found = {}
    for task, classes in TASKS.items():
        for model_type, names in classes.items():
            for name in [names] if isinstance(names, str) else names:
                found.setdefault(name, Architecture(task, name, model_type))
    families = filter(None, (timm.list_models(module=module) for module in timm.list_modules()))
    return [
        *found.values(),
        *(Architecture("timm", f"timm:{_modest(family)}") for family in families),
        *(Architecture("torchvision", f"torchvision:{name}") for name in torchvision.models.list_models()),
    ]


def _modest(family):
    """Small members have the same kinds of layer, and fewer of them."""
    small = (name for size in ("tiny", "small", "base") for name in family if size in name)
    return next(small, family[0])
