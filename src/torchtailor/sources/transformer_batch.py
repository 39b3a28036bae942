"""What all inputs of a transformers model start from: its config's sizes, and tokens."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torchtailor.errors import InputError
from torchtailor.sources.inputs import Feed

Inputs = dict[str, Any]

DEFAULT_TOKENS = 512


class Batch:
    """Reads a model's config and signature."""

    def __init__(self, feed: Feed) -> None:
        model: Any = feed.step.model
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.feed, self.model, self.config = feed, model, model.config
        self.size = feed.batch
        self.head = type(model).__name__

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.model.forward).parameters

    def setting(self, *names: str, part: str = "", default: Any = None) -> Any:
        """The first of these settings that the config has, looking first in sub-configs for `part`."""
        configs = sorted(_configs(self.config), key=lambda named: not re.search(part, named[0]))
        values = (getattr(config, name, None) for _, config in configs for name in names)
        return next((value for value in values if value is not None), default)

    def tokens(self, *shape: int) -> Tensor:
        """Ids of ordinary tokens: a special one may stand for padding or an image."""
        special = {
            token
            for _, config in _configs(self.config)
            for name, value in vars(config).items()
            if name.endswith(("token_id", "token_index", "_index"))
            for token in (value if isinstance(value, list) else [value])
            if isinstance(token, int)
        }
        vocabulary = self.setting("vocab_size", part="text|decoder", default=256)
        ordinary = [token for token in range(min(vocabulary, 256)) if token not in special]
        return self.feed.cycle(ordinary or [0], *shape)

    @property
    def codebooks(self) -> int:
        """A decoder of audio codes takes a row of tokens for each."""
        count: int = getattr(self.config, "num_codebooks", 1)
        return count if count > 1 and isinstance(self.model.get_input_embeddings(), nn.ModuleList) else 1

    @property
    def positions(self) -> int:
        """The longest sequence that the model was made for, if it is positive."""
        names = ("max_target_positions", "max_position_embeddings")
        return int(self.setting(*names, part="text|decoder", default=0))

    def length(self, default: int) -> int:
        length = self.feed.seq(min(default, self.positions) if self.positions > 0 else default)
        self.check_positions(length)
        return length

    def check_positions(self, length: int, cached: int = 0) -> None:
        """Learned positions end at their table's last row. Computed ones go on."""
        if not 0 < (limit := self.positions) < cached + length:
            return
        rows = {module.num_embeddings for module in self.model.modules() if isinstance(module, nn.Embedding)}
        if (rows - {self.setting("vocab_size", part="text|decoder")}) & {limit, limit + 1, limit + 2}:
            most = f"--cache {limit - length}" if cached and length < limit else f"--seq {limit}"
            raise InputError(f"{self.head} has embeddings for {limit} positions. Use {most} or less.")
        if (
            warning := f"Warning: the model was made for at most {limit} tokens."
        ) not in self.feed.step.notes:
            self.feed.step.notes.append(warning)

    def text(self, default: int = DEFAULT_TOKENS) -> Inputs:
        choices = [2] if self.head.endswith("ForMultipleChoice") else []
        ids = self.tokens(self.size * self.codebooks, *choices, self.length(default))
        end = self.setting("eos_token_id")
        if self.config.is_encoder_decoder and "Classification" in self.head and isinstance(end, int):
            ids[..., -1] = end  # They classify the state at this token.
        if self.takes("lang_ids") and not self.setting("default_language"):
            return self._masked(ids) | {"lang_ids": self.feed.filled(0, self.size)}
        return self._masked(ids)

    def _masked(self, ids: Tensor) -> Inputs:
        mask = {"attention_mask": self.feed.filled(1, *ids.shape)} if self.takes("attention_mask") else {}
        return {"input_ids": ids, **mask}

    def picture(self) -> tuple[int, ...]:
        size = self.setting("image_size", "img_size", part="vision|encoder", default=224)
        channels = self.setting("num_channels", "in_channels", part="vision|encoder", default=3)
        return (channels, size, size) if isinstance(size, int) else (channels, size[0], size[-1])


def _configs(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, config
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            yield from _configs(part, f"{path}.{name}")
