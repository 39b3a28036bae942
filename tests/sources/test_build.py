import json
import sys

import pytest
import torch

from support.configs import IMAGE, SEQ2SEQ, TEXT, config_folder
from support.zoo import TOKENS
from torchtailor.errors import InputError
from torchtailor.sources.build import build_step
from torchtailor.sources.request import Request, parse_input

WAVE = {**TEXT, "conv_dim": [8] * 7, "mask_time_prob": 0.0}
ARCHITECTURES = {
    "LlamaForCausalLM": ("llama", TEXT),
    "BertForMaskedLM": ("bert", TEXT),
    "BertForSequenceClassification": ("bert", {**TEXT, "num_labels": 1}),
    "BertForTokenClassification": ("bert", TEXT),
    "BertForQuestionAnswering": ("bert", TEXT),
    "BertForMultipleChoice": ("bert", TEXT),
    "BartForSequenceClassification": ("bart", SEQ2SEQ),
    "T5ForConditionalGeneration": ("t5", {"d_model": 16, "d_ff": 16, "num_layers": 1, **TOKENS}),
    "ViTForImageClassification": ("vit", IMAGE),
    "CLIPModel": ("clip", {"text_config": TEXT, "vision_config": IMAGE}),
    "Siglip2ForImageClassification": ("siglip2", {"vision_config": {**IMAGE, "num_patches": 16}}),
    "XmodForMaskedLM": ("xmod", TEXT),
    "WhisperForConditionalGeneration": ("whisper", {**SEQ2SEQ, "max_source_positions": 20}),
    "Wav2Vec2ForCTC": ("wav2vec2", WAVE),
}


def write_config(folder, architecture="LlamaForCausalLM", encoding="utf-8", **changes):
    pytest.importorskip("transformers")
    model_type, settings = ARCHITECTURES[architecture]
    config = {"model_type": model_type, "architectures": [architecture], **settings, **changes}
    (folder / "config.json").write_text(json.dumps(config), encoding)
    return str(folder)


def run(step):
    return step.model(*step.args, **step.kwargs)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_inferred_inputs_give_the_models_real_loss(tmp_path, architecture):
    seq = 4000 if architecture == "Wav2Vec2ForCTC" else None if "ForImage" in architecture else 12
    request = Request(write_config(tmp_path, architecture), 3, seq, real=True, options={"train": True})
    step = build_step(request)
    assert type(step.model).__name__ == architecture
    assert len(next(iter(step.kwargs.values()))) == 3
    assert run(step).loss.isfinite()
    assert not step.assumptions


def test_a_huge_model_is_not_allocated(tmp_path):
    state = torch.get_rng_state()
    step = build_step(Request(write_config(tmp_path, hidden_size=2**18, head_dim=64, vocab_size=2**22)))
    assert sum(parameter.numel() for parameter in step.model.parameters()) > 2**41
    assert step.kwargs["input_ids"].shape == (1, 512)
    assert step.kwargs["attention_mask"].all()
    assert "labels" not in step.kwargs
    assert torch.equal(state, torch.get_rng_state())


def test_dtype_comes_from_the_option_then_the_config(tmp_path):
    folder = write_config(tmp_path, encoding="utf-16", torch_dtype="bfloat16")
    step = build_step(Request(f"{folder}/config.json"))
    assert step.dtype == torch.bfloat16
    assert "bfloat16, as the config says" in step.notes[0]
    assert build_step(Request(folder, dtype="float16")).dtype == torch.float16


def test_guesses_about_the_checkpoint_are_stated(tmp_path):
    folder = write_config(tmp_path, architectures=None, quantization_config={"quant_method": "awq"})
    head, quantised = build_step(Request(folder)).assumptions
    assert "LlamaForCausalLM" in head
    assert "quantised (awq)" in quantised


def test_a_decoder_of_audio_codes_gets_a_row_for_each_codebook(tmp_path):
    settings = {**TEXT, "ffn_dim": 16, "num_codebooks": 3}
    folder = config_folder(tmp_path, "MusicgenForCausalLM", settings)
    output = run(build_step(Request(folder, batch=2, seq=5, real=True, options={"train": True})))
    assert output.logits.shape[:2] == (2 * 3, 5)
    assert output.loss.isfinite()


def test_a_sequence_beyond_learned_positions_is_refused(tmp_path):
    with pytest.raises(InputError, match="--seq 64 or less"):
        build_step(Request(write_config(tmp_path, "BertForMaskedLM", max_position_embeddings=64), seq=65))
    rotary = build_step(Request(write_config(tmp_path, max_position_embeddings=64), seq=65))
    assert "at most 64" in rotary.notes[-1]


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    dynamic = pytest.importorskip("transformers.dynamic_module_utils")
    monkeypatch.setattr(dynamic, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "own.py").write_text(
        "import pathlib\nimport transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    folder = write_config(tmp_path, model_type="own", architectures=["Own"], auto_map=classes)
    with pytest.raises(InputError, match="--trust-remote-code"):
        build_step(Request(folder))
    assert not (tmp_path / "ran").exists()
    assert type(build_step(Request(folder, trust_remote_code=True)).model).__name__ == "Own"


@pytest.mark.parametrize(
    "name",
    [
        "some-lab/model-1.5",
        "https://huggingface.co/some-lab/model-1.5/tree/main",
        "hf.co/some-lab/model-1.5/blob/main/config.json?download=true",
    ],
)
def test_only_the_config_is_fetched_from_the_hub(name, tmp_path, monkeypatch):
    hub, fetched = pytest.importorskip("huggingface_hub"), []

    def download(repo, name, subfolder):
        fetched.append((repo, name))
        return f"{write_config(tmp_path)}/config.json"

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert type(build_step(Request(name)).model).__name__ == "LlamaForCausalLM"
    assert fetched == [("some-lab/model-1.5", "config.json")]


def test_an_adapter_points_to_its_base_model(tmp_path):
    adapter = {"peft_type": "LORA", "base_model_name_or_path": "some-lab/base"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with pytest.raises(InputError, match="'some-lab/base', and add --lora"):
        build_step(Request(str(tmp_path)))


def test_an_absurd_depth_is_refused_before_any_layer_is_built(tmp_path):
    folder = config_folder(tmp_path, "CLIPModel", {"text_config": {"num_hidden_layers": 10**9}})
    with pytest.raises(InputError, match="the limit is 10,000 layers"):
        build_step(Request(folder))


def test_a_diffusers_pipeline_gives_its_denoiser(tmp_path):
    pytest.importorskip("diffusers")
    config = {
        "_class_name": "UNet2DConditionModel",
        "sample_size": 8,
        "block_out_channels": [32],
        "down_block_types": ["CrossAttnDownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "cross_attention_dim": 16,
    }
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet" / "config.json").write_text(json.dumps(config))
    assert run(build_step(Request(str(tmp_path), batch=2, real=True))).sample.shape == (2, 4, 8, 8)


@pytest.mark.parametrize(
    ("name", "params", "size"),
    [
        ("torchvision:alexnet", 61_100_840, 224),
        ("torchvision:inception_v3", 27_161_264, 299),
        ("timm:swin_tiny_patch4_window7_224", 28_288_354, 224),
    ],
)
def test_vision_libraries(name, params, size):
    pytest.importorskip(name.partition(":")[0])
    step = build_step(Request(name, batch=2, dtype="bfloat16"))
    assert sum(parameter.numel() for parameter in step.model.parameters() if parameter.is_meta) == params
    assert (step.args[0].shape, step.args[0].dtype) == ((2, 3, size, size), torch.bfloat16)
    with pytest.raises(InputError, match="Did you mean"):
        build_step(Request(name[:-1]))


def test_given_inputs_take_dtypes_and_values_from_their_names(tmp_path):
    specs = tuple(map(parse_input, ["2x5", "attention_mask=2x5", "position_ids=2x5"]))
    step = build_step(Request(write_config(tmp_path), inputs=specs, real=True))
    assert step.kwargs["attention_mask"].all()
    assert step.kwargs["position_ids"].tolist() == [[0, 1, 2, 3, 4]] * 2
    assert run(step).logits.shape == (2, 5, 512)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install 'torchtailor\[vision\]'"):
        build_step(Request("timm:resnet50"))
