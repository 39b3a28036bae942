"""Inputs for a transformers model, as its tokenizer or processor would make them, without padding."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from torchtailor.errors import InputError
from torchtailor.sources.inputs import Feed

Inputs = dict[str, Any]

_DEFAULT_TOKENS = 512
_DEFAULT_DECODED_TOKENS = 128
_TEN_SECONDS = {"samples": 160_000, "frames": 1_000}


def infer(feed: Feed) -> None:
    model: Any = feed.step.model
    batch = _Batch(feed, model.get_base_model() if hasattr(model, "get_base_model") else model)
    if not (make := _MAIN_INPUTS.get(str(batch.model.main_input_name))):
        return
    if not (inputs := make(batch)):
        return
    batch.add_other_modality(inputs)
    if batch.takes("decoder_input_ids"):
        inputs["decoder_input_ids"] = batch.decoder_tokens(inputs)
    if feed.request.train:
        inputs |= batch.labels(inputs)
    feed.step.kwargs = inputs


class _Batch:
    def __init__(self, feed: Feed, model: Any) -> None:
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

    def length(self, default: int) -> int:
        limit = self.setting(
            "max_target_positions", "max_position_embeddings", part="text|decoder", default=0
        )
        length = self.feed.seq(min(default, limit) if limit > 0 else default)
        if 0 < limit < length:
            tables = (module for module in self.model.modules() if isinstance(module, nn.Embedding))
            vocabulary = self.setting("vocab_size", part="text|decoder")
            if any(
                limit <= table.num_embeddings <= limit + 2
                for table in tables
                if len(table.weight) != vocabulary
            ):
                raise InputError(
                    f"{self.head} has embeddings for {limit} positions. Use --seq {limit} or less."
                )
            self.feed.step.notes.append(f"Warning: the model was made for at most {limit} tokens.")
        return length

    def text(self) -> Inputs:
        choices = [2] if self.head.endswith("ForMultipleChoice") else []
        ids = self.tokens(self.size, *choices, self.length(_DEFAULT_TOKENS))
        end = self.setting("eos_token_id")
        if self.config.is_encoder_decoder and "Classification" in self.head and isinstance(end, int):
            ids[..., -1] = end  # They classify the state at this token.
        mask = {"attention_mask": self.feed.filled(1, *ids.shape)} if self.takes("attention_mask") else {}
        return {"input_ids": ids, **mask}

    def picture(self) -> tuple[int, ...]:
        size = self.setting("image_size", "img_size", part="vision|encoder", default=224)
        channels = self.setting("num_channels", "in_channels", part="vision|encoder", default=3)
        return (channels, size, size) if isinstance(size, int) else (channels, size[0], size[-1])

    def images(self) -> Inputs:
        frames = self.setting("num_frames", "frames_per_clip")
        clip = [self.feed.seq(frames)] if frames and "ForImage" not in self.head else []
        name = "pixel_values" if self.takes("pixel_values") else "pixel_values_videos"
        return {name: self.feed.floats(self.size, *clip, *self.picture())}

    def audio_length(self, unit: str) -> int:
        """`--seq` counts the decoder's tokens where there is a decoder."""
        return _TEN_SECONDS[unit] if self.takes("decoder_input_ids") else self.feed.seq(_TEN_SECONDS[unit])

    def waveform(self) -> Inputs:
        if bins := self.setting("num_mel_bins"):  # A spectrogram, despite the name.
            return {"input_values": self.feed.floats(self.size, self.config.max_length, bins)}
        channels = [self.config.audio_channels] if self.setting("audio_channels") else []
        name = self.model.main_input_name
        return {name: self.feed.floats(self.size, *channels, self.audio_length("samples"))}

    def spectrogram(self) -> Inputs:
        positions = self.setting("max_source_positions", part="audio|encoder")
        bins = self.setting("num_mel_bins", part="audio|encoder")
        if bins and positions:  # A window of fixed length, which a strided convolution halves.
            return {"input_features": self.feed.floats(self.size, bins, 2 * positions)}
        width = bins or self.setting("input_feat_per_channel", "feature_projection_input_dim", default=80)
        return {"input_features": self.feed.floats(self.size, self.audio_length("frames"), width)}

    def by_task(self) -> Inputs:
        """For a model whose one argument takes any modality."""
        tasks = {"Speech|Audio": self.waveform, "Image": self.images, "LM|Sequence": self.text}
        make = next((make for task, make in tasks.items() if re.search(task, self.head)), None)
        return {"inputs": next(iter(make().values()))} if make else {}

    def add_other_modality(self, inputs: Inputs) -> None:
        if not (self.takes("input_ids") and self.takes("pixel_values")):
            return
        if "input_ids" not in inputs:
            inputs |= self.text()
        elif self.model.can_generate() or self.setting("image_token_id", "image_token_index"):
            self.feed.step.assumptions.append("The input is text alone, so the vision encoder does not run.")
        else:
            inputs |= self.images()

    def decoder_tokens(self, inputs: Inputs) -> Tensor:
        if "input_ids" in inputs:
            return self.tokens(*inputs["input_ids"].shape)
        return self.tokens(self.size, self.length(_DEFAULT_DECODED_TOKENS))

    def labels(self, inputs: Inputs) -> Inputs:
        makers = (make for pattern, make in _LABELS.items() if re.search(pattern, self.head))
        make = next(makers, _Batch.token_labels if self.model.can_generate() else None)
        labels = make(self, inputs) if make else {}
        if labels and all(map(self.takes, labels)):
            return labels
        if self.takes("return_loss"):
            return {"return_loss": True}
        self.feed.step.assumptions.append(f"{self.head} gets no labels: the loss is the sum of its outputs.")
        return {}

    def token_labels(self, inputs: Inputs) -> Inputs:
        ids = inputs.get("decoder_input_ids", inputs.get("input_ids", inputs.get("inputs")))
        return {} if ids is None else {"labels": ids.clone()}

    def class_labels(self, inputs: Inputs) -> Inputs:
        classes = self.config.num_labels
        if classes == 1 or self.setting("problem_type") in ("regression", "multi_label_classification"):
            return {"labels": self.feed.floats(self.size, classes)}
        return {"labels": self.feed.filled(0, self.size)}

    def tag_labels(self, inputs: Inputs) -> Inputs:
        return {"labels": self.feed.filled(0, *inputs["input_ids"].shape)}

    def span_labels(self, inputs: Inputs) -> Inputs:
        return {name: self.feed.filled(0, self.size) for name in ("start_positions", "end_positions")}

    def pixel_labels(self, inputs: Inputs) -> Inputs:
        return {"labels": self.feed.filled(0, self.size, *self.picture()[1:])}

    def transcript_labels(self, inputs: Inputs) -> Inputs:
        # Speech has about 15 characters a second.
        unit, audio = (
            ("frames", "input_features") if "input_features" in inputs else ("samples", "input_values")
        )
        return {"labels": self.tokens(self.size, max(150 * inputs[audio].shape[1] // _TEN_SECONDS[unit], 1))}


def _configs(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, config
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            yield from _configs(part, f"{path}.{name}")


_MAIN_INPUTS: dict[str, Callable[[_Batch], Inputs]] = {
    "input_ids": _Batch.text,
    "pixel_values": _Batch.images,
    "pixel_values_videos": _Batch.images,
    "input_values": _Batch.waveform,
    "inputs": _Batch.by_task,
    "input_features": _Batch.spectrogram,
}
# By the task in the class's name.
_LABELS: dict[str, Callable[[_Batch, Inputs], Inputs]] = {
    r"For(Sequence|Image|Audio|Video)Classification|ForMultipleChoice": _Batch.class_labels,
    r"ForTokenClassification": _Batch.tag_labels,
    r"ForQuestionAnswering": _Batch.span_labels,
    r"ForSemanticSegmentation": _Batch.pixel_labels,
    r"ForCTC": _Batch.transcript_labels,
    r"For(Masked|Causal)LM|LMHead|ForConditionalGeneration": _Batch.token_labels,
}
