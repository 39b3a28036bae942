import pytest

import torchtailor as tt
from support.configs import IMAGE, TEXT, config_folder
from torchtailor.sources.build import build_step
from torchtailor.sources.request import Request

LANGUAGE = {**TEXT, "num_key_value_heads": 2, "num_hidden_layers": 1}
PARTS = {"text_config": LANGUAGE, "vision_config": IMAGE}
WIDTH = TEXT["hidden_size"]
ROTARY = {"rope_type": "default", "mrope_section": [1, 1, WIDTH // TEXT["num_attention_heads"] // 2 - 2]}
# With the tokens that each one's processor would give an image of 4 x 4 patches, or else of 32 x 32.
MODELS = {
    "LlavaForConditionalGeneration": ({**PARTS, "image_token_index": 5}, 16),
    "Gemma3ForConditionalGeneration": ({**PARTS, "image_token_index": 5, "mm_tokens_per_image": 4}, 4),
    "Idefics3ForConditionalGeneration": ({**PARTS, "image_token_id": 5, "pad_token_id": 0}, 4),
    "Qwen2VLForConditionalGeneration": (
        {
            "text_config": {**LANGUAGE, "rope_parameters": ROTARY},
            "vision_config": {
                "depth": 1,
                "embed_dim": 16,
                "num_heads": 2,
                "hidden_size": WIDTH,
                "patch_size": 2,
            },
            "image_token_id": 5,
        },
        256,
    ),
}


@pytest.mark.parametrize("architecture", MODELS)
def test_an_image_fills_its_placeholders_in_a_real_run(tmp_path, architecture):
    settings, tokens = MODELS[architecture]
    folder = config_folder(tmp_path, architecture, settings)
    step = build_step(Request(folder, batch=2, seq=tokens + 6, real=True, options={"train": True}))
    is_image = step.kwargs["input_ids"] == 5
    assert is_image.sum(1).tolist() == [tokens, tokens]
    assert (step.kwargs["labels"][is_image] == -100).all()
    assert f"takes {tokens} of its tokens" in step.assumptions[-1]
    step.model(**step.kwargs).loss.backward()
    assert any(p.grad is not None for name, p in step.model.named_parameters() if "patch_embed" in name)
    assert not step.run(tt.estimate).uncounted


def test_text_alone_is_stated(tmp_path):
    folder = config_folder(tmp_path, "LlavaForConditionalGeneration", {**PARTS, "image_token_index": 5})
    step = build_step(Request(folder, seq=12))
    assert "pixel_values" not in step.kwargs
    assert "text alone" in step.assumptions[-1]
    assert "--seq 18 or more" in step.assumptions[-1]
    assert build_step(Request(folder)).kwargs["input_ids"].shape == (1, 512 + 16)
