"""Weights that are read from safetensors as needed, against transformers' and diffusers' own loading."""

import hashlib
import sys

import psutil
import pytest
import torch
from torch import nn

import torchtailor as tt
from support.allocator import peak_since_birth
from support.offloading import assert_same, batch, stack, train, weight_bytes

transformers = pytest.importorskip("transformers")
save_file = pytest.importorskip("safetensors.torch").save_file

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
TOKENS = torch.arange(6).view(1, 6)


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def saved(kind, folder, layers=2, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_hidden_layers=layers, **settings)
    (model := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(
        folder, max_shard_size="200KB"
    )
    return model.eval(), on_meta(transformers.AutoModelForCausalLM.from_config, config).eval()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", {"num_key_value_heads": 1, "num_local_experts": 12}),
        ("gpt_neox", {}),
        ("gpt2", {"n_positions": 64}),
    ],
)
@torch.no_grad()
def test_keys_are_renamed_fused_and_tied_as_transformers_does(kind, settings, tmp_path):
    model, blank = saved(kind, tmp_path, **settings)
    plan = tt.fit(blank, TOKENS, budget=int(0.7 * weight_bytes(model)), offload="disk")
    fitted = plan.apply(blank, checkpoint=tmp_path)
    assert plan.offloaded_state.weights and all(weight.is_meta for weight in blank.parameters())
    assert_same(fitted.state_dict(), model.state_dict())
    torch.testing.assert_close(fitted(TOKENS).logits, model(TOKENS).logits)


@torch.no_grad()
def test_a_language_model_generates_in_an_eighth_without_planning_for_each_token(tmp_path, capsys):
    model, blank = saved("llama", tmp_path, layers=24, num_key_value_heads=1, head_dim=64)
    plan = tt.fit(blank, TOKENS, budget=weight_bytes(model) // 8, offload="disk")

    def prepare():
        fitted = plan.apply(blank, checkpoint=tmp_path)
        return lambda: fitted(TOKENS)

    assert peak_since_birth(prepare) <= plan.budget
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    fitted = plan.apply(blank, checkpoint=tmp_path)
    assert_same(fitted.generate(TOKENS, **options), model.generate(TOKENS, **options))
    assert capsys.readouterr().err.count("planning again") <= 4


@torch.no_grad()
def test_a_diffusion_transformer_runs_in_an_eighth(tmp_path):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    sizes = {"num_attention_heads": 2, "attention_head_dim": 48, "sample_size": 8, "num_embeds_ada_norm": 9}
    (model := kind(num_layers=8, **sizes).eval()).save_pretrained(tmp_path)
    call = torch.randn(1, 4, 8, 8), torch.tensor([5]), torch.tensor([3])
    blank = kind(num_layers=8, **sizes).eval()
    for module in blank.modules():  # as accelerate's `init_empty_weights` leaves it, with its buffers
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(weight.to("meta")))
    plan = tt.fit(blank, call, budget=weight_bytes(model) // 8, offload="disk")

    def prepare():
        fitted = plan.apply(blank, checkpoint=tmp_path)
        return lambda: fitted(*call)

    assert peak_since_birth(prepare) <= plan.budget
    torch.testing.assert_close(prepare()().sample, model(*call).sample)


@pytest.fixture
def file(tmp_path):
    save_file(stack().state_dict(), path := tmp_path / "model.safetensors")
    digest = hashlib.sha256(path.read_bytes()).digest()
    yield path
    assert hashlib.sha256(path.read_bytes()).digest() == digest


@pytest.fixture(scope="module")
def training():
    return tt.fit(
        on_meta(stack), batch(), train=True, optimizer="adamw", budget=weight_bytes(stack()), offload="disk"
    )


@pytest.mark.parametrize("inplace", [False, True])
def test_training_never_writes_to_the_checkpoint(training, file, inplace, transport):
    blank, reference = on_meta(stack), stack()
    early = torch.optim.AdamW(blank.parameters())
    fitted = training.apply(blank, checkpoint=file.parent, inplace=inplace)
    assert (fitted is blank) == inplace
    optimizer = training.wrap(early if inplace else torch.optim.AdamW(fitted.parameters()))
    assert train(fitted, optimizer, batch()) == train(
        reference, torch.optim.AdamW(reference.parameters()), batch()
    )


@pytest.mark.parametrize("transport", ["mapped", "copied"], indirect=True)
def test_a_write_through_data_is_kept(training, file, transport):
    fitted, reference = training.apply(on_meta(stack), checkpoint=file), stack()
    for model in (fitted, reference):
        for weight in model.parameters():
            weight.data.view(-1)[len(weight.view(-1)) // 2] += 1  # as peft merges an adapter
    for _ in range(2):
        assert_same(fitted(batch()), reference(batch()))


def test_another_precision_is_converted_and_a_quantised_one_refused(training, tmp_path):
    reference = stack().bfloat16()
    save_file(reference.state_dict(), tmp_path / "half.safetensors")
    fitted = training.apply(on_meta(stack), checkpoint=tmp_path)
    assert_same(fitted(batch()), reference.float()(batch()))
    save_file(reference.to(torch.float8_e4m3fn).state_dict(), tmp_path / "eight.safetensors")
    with pytest.raises(tt.PlanError, match="is quantised"):
        training.apply(on_meta(stack), checkpoint=tmp_path / "eight.safetensors")
    with pytest.raises(tt.TailorError, match="Name one"):
        training.apply(on_meta(stack), checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut short"),
        (lambda path: path.write_text("version https://git-lfs.example/spec/v1"), "Git LFS"),
        (lambda path: path.write_bytes(b""), "Cannot read"),
        (lambda path: path.unlink(), "no checkpoint"),
        (lambda path: save_file(stack(7).state_dict(), path), "lacks '7.norm.weight'"),
    ],
)
def test_a_bad_checkpoint_leaves_the_model_as_it_was(training, tmp_path, spoil, message):
    save_file(stack().state_dict(), path := tmp_path / "model.safetensors")
    spoil(path)
    with pytest.raises(tt.TailorError, match=message):
        training.apply(blank := on_meta(stack), checkpoint=path, inplace=True)
    assert all(weight.is_meta for weight in blank.parameters()) and "forward" not in vars(blank)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep a file's pages mapped")
@torch.no_grad()
def test_resident_memory_stays_within_the_budget(tmp_path):
    def build():
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(48))).eval()

    save_file(build().state_dict(), tmp_path / "model.safetensors")
    blank, x, process, seen = on_meta(build), torch.ones(4, 1024), psutil.Process(), []
    for layer in blank:
        layer.register_forward_pre_hook(lambda *_: seen.append(process.memory_info().rss))
    plan = tt.fit(blank, x, budget=weight_bytes(blank) // 8, offload="disk")
    nn.Linear(1024, 1024)(x)  # the kernel's own code and buffers
    before = process.memory_info().rss
    seen.clear()
    fitted = plan.apply(blank, checkpoint=tmp_path)
    fitted(x), fitted(x)
    assert max(seen) - before < plan.budget


def test_a_checkpoint_that_changes_under_the_model_is_an_error(training, tmp_path):
    save_file(stack().state_dict(), path := tmp_path / "model.safetensors")
    fitted = training.apply(on_meta(stack), checkpoint=path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(tt.PlanError, match="has been overwritten"):
        fitted(batch())


def test_tied_weights_that_differ_in_the_checkpoint_are_refused(file):
    blank = on_meta(stack)
    blank[1].up.weight = blank[0].up.weight
    with pytest.raises(tt.PlanError, match="different values"):
        tt.fit(blank, batch(), budget="1GiB").apply(blank, checkpoint=file)
