import pytest

import torchtailor as tt
from support.configs import TEXT, config_folder
from torchtailor.errors import InputError
from torchtailor.sources.build import build_step
from torchtailor.sources.request import Lora, Request, parse_lora

pytest.importorskip("peft")

WIDTH, INNER, LAYERS = TEXT["hidden_size"], TEXT["intermediate_size"], TEXT["num_hidden_layers"]
TRAINING = {"train": True, "optimizer": "adamw"}


@pytest.mark.parametrize(
    ("architecture", "lora", "trained"),
    [
        ("LlamaForCausalLM", "4", LAYERS * 4 * 2 * 2 * WIDTH),
        ("LlamaForCausalLM", "4:up_proj", LAYERS * 4 * (WIDTH + INNER)),
        ("LlamaForCausalLM", "4:all-linear", LAYERS * 4 * (4 * 2 * WIDTH + 3 * (WIDTH + INNER))),
        ("GPT2LMHeadModel", "2", LAYERS * 2 * 4 * WIDTH),
        ("BertForSequenceClassification", "2", LAYERS * 2 * 2 * 2 * WIDTH + 2 * (WIDTH + 1)),
    ],
)
def test_only_adapters_and_a_new_head_are_trained(tmp_path, architecture, lora, trained):
    folder = config_folder(tmp_path, architecture, TEXT)
    step = build_step(Request(folder, seq=8, lora=parse_lora(lora), options=TRAINING))
    assert all(parameter.is_meta for parameter in step.model.parameters())
    assert step.run(tt.estimate).trainable_params == trained


def test_the_estimate_is_that_of_a_real_run(tmp_path):
    folder = config_folder(tmp_path, "LlamaForCausalLM", TEXT)
    options = {"seq": 16, "lora": Lora(4), "dtype": "bfloat16", "options": TRAINING}
    estimated = build_step(Request(folder, **options)).run(tt.estimate)
    measured = build_step(Request(folder, **options, real=True)).run(tt.measure, repeat=1)
    assert estimated.memory.peak == pytest.approx(measured.memory.peak, rel=0.01)


def test_adapters_decode_too(tmp_path):
    folder = config_folder(tmp_path, "LlamaForCausalLM", TEXT)
    bare, adapted = (
        build_step(Request(folder, cache=9, lora=lora)).run(tt.estimate) for lora in (None, Lora(4))
    )
    assert adapted.macs.total - bare.macs.total == adapted.params - bare.params


def test_a_misspelt_target_is_not_passed_over(tmp_path):
    with pytest.raises(InputError, match=r"no such module.*'k_proj'"):
        build_step(
            Request(config_folder(tmp_path, "LlamaForCausalLM", TEXT), lora=parse_lora("4:q_proj, kproj"))
        )


@pytest.mark.parametrize("text", ["0", "-1", "eight", "8:", "8.5", ""])
def test_malformed_ranks_are_refused(text):
    with pytest.raises(InputError, match="--lora"):
        parse_lora(text)
