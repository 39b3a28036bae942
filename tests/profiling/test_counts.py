"""MACs and parameters from `estimate`, against known answers and against real unfused runs."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import torchtailor as tt
from support.reference_macs import reference_macs
from support.zoo import ZOO, hf_model, torchvision_models


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(*self.layers, *args)


def randoms(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def einsum_attention(query, key, value):
    return torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", query, key).softmax(-1), value)


@pytest.mark.parametrize(
    "attention",
    [F.scaled_dot_product_attention, lambda q, k, v: (q @ k.mT).softmax(-1) @ v, einsum_attention],
)
def test_attention_counts_the_same_in_every_spelling_and_every_time(attention):
    model, inputs = Apply(attention), randoms((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8))
    assert [tt.estimate(model, inputs).macs.total for _ in range(3)] == [3360] * 3


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11, bias=False))
    model[1].weight = model[0].weight
    assert tt.estimate(model, torch.tensor([[1, 2]])).params == 44


def test_one_layer_under_three_names():
    profile = tt.estimate(nn.Sequential(*[nn.Linear(6, 6, bias=False)] * 3), torch.randn(1, 6))
    assert (profile.macs.total, profile.params) == (108, 36)


def test_grouped_transposed_convolution():
    model = nn.ConvTranspose2d(6, 9, 3, stride=2, groups=3, bias=False)
    macs = tt.estimate(model, torch.randn(2, 6, 5, 5, requires_grad=True), train=True).macs
    assert (macs.forward, macs.backward) == (8100, 16200)


@pytest.mark.parametrize(
    ("model", "shapes", "macs"),
    [
        (nn.LSTM(6, 8), [(4, 2, 6)], 3584),
        (nn.Linear(6, 10), [(2, 7, 6)], 840),
        (Apply(torch.matmul), [(3, 1, 2, 6), (4, 6, 5)], 720),
        (Apply(torch.matmul), [(5, 6), (6,)], 30),
    ],
)
def test_small_layers(model, shapes, macs):
    counted = tt.estimate(model, randoms(*shapes)).macs.total
    assert (counted, type(counted)) == (macs, int)


def test_flops_are_twice_the_macs_and_the_rest():
    profile = tt.estimate(nn.Sequential(nn.Linear(6, 10), nn.ReLU()), torch.randn(2, 7, 6))
    assert profile.flops.total == 2 * 840 + 140 + 140


def test_lenet():
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)),
    )
    profile = tt.estimate(model, torch.empty(1024, 1, 32, 32, device="meta"))
    assert (profile.macs.total, profile.params) == (426_516_480, 61_706)


def test_alexnet():
    with torch.device("meta"):
        model, image = torchvision_models().alexnet(), torch.empty(1, 3, 224, 224)
    profile = tt.estimate(model, image)
    assert (profile.macs.total, profile.params) == (714_188_480, 61_100_840)


def test_bert_base():
    with torch.device("meta"):
        model = hf_model("AutoModelForSequenceClassification", "bert", num_labels=2)
    profile = tt.estimate(model, torch.ones(4, 128, dtype=torch.long))
    assert (profile.macs.total, profile.params) == (44_696_868_864, 109_483_778)


def test_lora_backward_is_about_one_forward():
    peft = pytest.importorskip("peft")
    with torch.device("meta"):
        config = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.get_peft_model(hf_model("AutoModelForCausalLM", "gpt2"), config)
    ids = torch.ones(1, 512, dtype=torch.long)
    macs = tt.estimate(model, kwargs={"input_ids": ids, "labels": ids}, train=True).macs
    assert macs.backward / macs.forward == pytest.approx(1.06, abs=0.01)


def assert_exact(model, args, kwargs=None):
    profiles = {train: tt.estimate(model, args, kwargs, train=train) for train in (False, True)}
    for train, profile in profiles.items():
        expected = reference_macs(model, args, kwargs, train=train)
        assert (profile.macs.forward, profile.macs.backward) == expected
        assert not profile.uncounted


@pytest.mark.parametrize("name", ZOO)
def test_real_architectures(name):
    assert_exact(*ZOO[name]())


def packed(rnn, source):
    return rnn(pack_padded_sequence(source, [5, 3, 2]))[0].data


def frozen(model, *prefixes):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(prefixes))
    return model


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True), 2, **options)


def padded(model, source):
    """No sequence fills the batch's length, so nested tensors would be shorter than it."""
    return model(source, src_key_padding_mask=torch.arange(9) >= torch.tensor([[6], [4], [1]]))


LAYERS = {
    "packed gru": lambda: (Apply(packed, nn.GRU(6, 8, 2, bidirectional=True)), (5, 3, 6)),
    "packed lstm": lambda: (Apply(packed, nn.LSTM(6, 8, 2)), (5, 3, 6)),
    "projected lstm": lambda: (nn.LSTM(6, 8, 2, proj_size=5), (5, 3, 6)),
    "half-frozen lstm": lambda: (frozen(nn.LSTM(6, 8, 2), "weight_ih_l0", "weight_hh_l1"), (5, 3, 6)),
    "half-frozen encoder": lambda: (frozen(encoder(), "layers.0.self_attn.in_proj"), (3, 9, 16)),
    "nested encoder": lambda: (Apply(padded, encoder()), (3, 9, 16)),
    "masked encoder": lambda: (Apply(padded, encoder(enable_nested_tensor=False)), (3, 9, 16)),
    "checkpointed": lambda: (
        Apply(functools.partial(checkpoint, use_reentrant=False), encoder()),
        (3, 9, 16),
    ),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_fused_layers(name):
    model, shape = LAYERS[name]()
    assert_exact(model, randoms(shape))


@pytest.mark.parametrize("name", ["llama", "lstm", "transformer_encoder"])
def test_macs_do_not_depend_on_the_device_or_the_precision(name):
    model, args, kwargs = ZOO[name]()
    steps = [
        {},
        {"autocast": torch.bfloat16},
        {"device": "h100"},
        {"device": "h100", "autocast": torch.bfloat16},
    ]
    for train in (False, True):
        profiles = [tt.estimate(model, args, kwargs, train=train, **step) for step in steps]
        assert all(profile.macs == profiles[0].macs and not profile.uncounted for profile in profiles)


@pytest.mark.parametrize("size", [4, 8, 36, 100])
def test_heads_that_a_gpu_pads_count_at_their_own_size(size):
    inputs = tuple(torch.randn(2, 3, 5, size, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    profile = tt.estimate(Apply(F.scaled_dot_product_attention), inputs, train=True, device="a100")
    assert "aten._scaled_dot_product_flash_attention" in {op.name for op in profile.ops}
    assert (profile.macs.forward, profile.macs.backward) == (300 * size, 600 * size)


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_has_the_macs_of_its_original():
    model = Apply(lambda rnn, head, x: head(rnn(x)[0]), nn.LSTM(6, 8), nn.Linear(8, 3))
    profile = tt.estimate(torch.ao.quantization.quantize_dynamic(copy.deepcopy(model)), torch.randn(4, 2, 6))
    assert profile.macs.total == 3584 + 8 * 8 * 3
    assert not profile.uncounted


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_factor_counts_its_stored_elements(layout):
    model = Apply(lambda layer, x, links: torch.sparse.mm(links, layer(x)), nn.Linear(6, 4))
    profile = tt.estimate(model, (torch.randn(5, 6), torch.eye(5).to_sparse(layout=layout)), train=True)
    assert (profile.macs.forward, profile.macs.backward) == (120 + 20, 120 + 20)
    assert not profile.uncounted


# L-BFGS needs a closure, and SparseAdam sparse gradients.
OPTIMIZERS = [name for name in torch.optim.__all__ if name[0].isupper()]
OPTIMIZERS = sorted(set(OPTIMIZERS) - {"LBFGS", "SparseAdam", "Optimizer"})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_are_counted(name):
    profile = tt.estimate(nn.Linear(6, 4, bias=False), torch.randn(2, 6), train=True, optimizer=name)
    assert profile.flops.optimizer >= 2 * 24
    assert not profile.uncounted
