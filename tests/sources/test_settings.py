import pytest

import torchtailor as tt
from support.cli import run_cli
from support.configs import IMAGE, TEXT, config_folder
from torchtailor.errors import InputError
from torchtailor.sources.build import build_step
from torchtailor.sources.request import Request, parse_settings
from torchtailor.sources.settings import with_settings


def changed(document, *texts):
    return with_settings(document, document, parse_settings(texts))


def built(folder, *texts):
    return build_step(Request(folder, settings=parse_settings(texts))).model


def test_values_are_json_python_or_words():
    texts = ["a=4", " b = True", "c=FALSE", "d=None", "e=gelu", "f=[1, 2]", "g=(1,2)", "h=1e-3", "i.j='x'"]
    assert list(parse_settings(texts).values()) == [4, True, False, None, "gelu", [1, 2], [1, 2], 1e-3, "x"]


@pytest.mark.parametrize("texts", [["depth"], ["depth="], ["=4"], ["a..b=1"], ["a=1", "a=2"]])
def test_malformed_settings_are_refused(texts):
    with pytest.raises(InputError, match="--set"):
        parse_settings(texts)


@pytest.mark.parametrize(
    ("before", "after"),
    [("ssfssf", "ssfssfssf"), ("dmmmmm", "dmmmmmmmm"), ("ddmama", "ddmamamam"), ("ssfssf", "ssfs")],
)
def test_lists_with_an_entry_a_layer_follow_the_depth(before, after):
    document = {"num_layers": 6, "kinds": list(before), "layer_pattern": before, "eos_token_id": [1] * 6}
    found = changed(document | {"cross_layers": [1, 4]}, f"num_layers={len(after)}")
    assert (found["kinds"], found["layer_pattern"]) == (list(after), after)
    assert found["eos_token_id"] == [1] * 6
    assert found["cross_layers"] == ([1, 4] if len(after) > 4 else [1])


def test_a_given_list_is_kept_in_any_order():
    assert changed({"depth": 2, "kinds": [0, 0]}, "kinds=[1,2]", "depth=3")["kinds"] == [1, 2]


@pytest.mark.parametrize("key", ["n_layer", "num_hidden_layers"])
def test_aliases_name_one_setting(tmp_path, key):
    assert len(built(config_folder(tmp_path, "GPT2LMHeadModel", TEXT), f"{key}=3").transformer.h) == 3


def test_derived_sizes_follow(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    folder = config_folder(
        tmp_path, "Qwen2ForCausalLM", {**TEXT, "layer_types": kinds, "num_key_value_heads": 2}
    )
    model = built(folder, "num_hidden_layers=5", "hidden_size=128", "rope_parameters.rope_theta=5")
    assert model.config.layer_types == (kinds * 3)[:5]
    assert model.model.layers[4].self_attn.head_dim == 128 // TEXT["num_attention_heads"]
    assert model.config.rope_parameters["rope_theta"] == 5


def test_the_number_of_labels_replaces_their_names(tmp_path):
    folder = config_folder(
        tmp_path, "BertForSequenceClassification", {**TEXT, "id2label": {"0": "a", "1": "b"}}
    )
    assert built(folder, "num_labels=7").classifier.out_features == 7


def test_dotted_keys_reach_parts_that_the_file_leaves_out(tmp_path):
    folder = config_folder(tmp_path, "CLIPModel", {"vision_config": IMAGE})
    assert len(built(folder, "text_config.num_hidden_layers=1").text_model.encoder.layers) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("projection_dims=8", "Did you mean 'projection_dim'"),
        ("num_hidden_layers=1", "Did you mean 'text_config.num_hidden_layers' or 'vision_config"),
        ("text_config.hiden_size=8", "Did you mean 'text_config.hidden_size'"),
        ("projection_dim=many", "takes a number"),
        ("projection_dim.x=1", "not a group"),
        ("text_config.num_hidden_layers=-1", "whole number"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        built(config_folder(tmp_path, "CLIPModel", {"text_config": TEXT, "vision_config": IMAGE}), text)


def test_a_derived_setting_is_not_silently_ignored(tmp_path):
    with pytest.raises(InputError, match="head_dim"):
        built(config_folder(tmp_path, "FalconForCausalLM", TEXT), "head_dim=3")


def test_timm_takes_keywords_and_a_choice_of_attention():
    pytest.importorskip("timm")
    request = Request("timm:vit_tiny_patch16_224", settings={"depth": 1, "img_size": 32}, attention="eager")
    step = build_step(request)
    assert len(step.model.blocks) == 1
    assert any("softmax" in op.name for op in step.run(tt.estimate).ops)
    with pytest.raises(InputError, match="would load weights"):
        build_step(Request("timm:resnet18", settings={"pretrained_cfg": "x"}))


def test_the_command_line_passes_and_reports_the_changes(tmp_path):
    folder, peaks = config_folder(tmp_path, "LlamaForCausalLM", TEXT), {}
    for attention in ("eager", "SDPA"):
        options = (
            "--set",
            "num_hidden_layers=1",
            "--attention",
            attention,
            "--json",
            str(tmp_path / "p.json"),
        )
        assert run_cli("estimate", folder, "--train", *options).code == 0
        profile = tt.load(tmp_path / "p.json")
        assert f"num_hidden_layers=1, {attention.lower()} attention" in profile.step.model
        peaks[attention] = profile.memory.saved
    assert peaks["eager"] - peaks["SDPA"] > 0.9 * TEXT["num_attention_heads"] * 512**2 * 4


@pytest.mark.parametrize("option", [("--set", "a=1"), ("--attention", "eager"), ("--attention", "flash")])
def test_a_factory_has_no_config(option):
    result = run_cli("estimate", "examples/gpt.py:build", *option)
    assert result.code == 2
    assert option[0] in result.err
