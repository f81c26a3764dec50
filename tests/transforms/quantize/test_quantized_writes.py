"""A write to a quantized layer's weight takes effect or raises, whichever way it comes."""

import copy
import io

import peft
import pytest
import safetensors.torch
import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import set_module_tensor_to_device
from diffusers.hooks import apply_group_offloading
from diffusers.training_utils import EMAModel
from torch import nn
from torch.nn.utils import parametrizations, vector_to_parameters
from transformers.pytorch_utils import Conv1D

import optpipe
from optpipe.errors import InputError
from tests.support.calls import denoise, distance
from tests.support.models import randomize, tiny_transformer

INT8 = {"rules": [{"quantize": {"format": "int8", "exclude_sensitive": False}}]}
X, NEW = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0))


def network(kind=nn.Linear):
    return randomize(nn.Sequential(kind(16, 16)))


WRITES = {
    "method": lambda w: w.mul_(2),
    "operator": lambda w: w.__iadd__(1),
    "data": lambda w: w.data.copy_(NEW),
    "detach": lambda w: w.detach().neg_(),
    "view": lambda w: w.view(-1)[3:90].zero_(),
    "transpose": lambda w: w.T[:2].fill_(1),
    "chunk": lambda w: w.chunk(2)[-1].zero_(),
    "setitem": lambda w: w.__setitem__(slice(4), 1),
    "mask": lambda w: w.__setitem__(w > 0, 0),
    "same dtype": lambda w: w.to(torch.float32).contiguous().abs_(),
    "out": lambda w: torch.neg(NEW, out=w),
    "outs": lambda w: torch.sort(NEW, out=(w, torch.empty(16, 16, dtype=torch.long))),
    "inplace": lambda w: nn.functional.relu(w, True),
    "aten": lambda w: torch.ops.aten.mul_.Scalar(w, 3),
    "foreach": lambda w: torch._foreach_mul_([NEW.clone(), w], 2),
    "normal": lambda w: nn.init.normal_(w),
    "kaiming": lambda w: nn.init.kaiming_uniform_(tensor=w),
    "zeros": lambda w: nn.init.zeros_(w),
}
writes = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@writes
@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
@torch.no_grad()
def test_a_write_to_a_state_dict_takes_effect_and_survives_undo(kind, write):
    stock, model = network(kind), network(kind)
    applied, before = optpipe.optimize(model, INT8), stock(X)
    for each in (stock, model):
        torch.manual_seed(0)
        write(each.state_dict()["0.weight"])
    assert distance(model(X), stock(X)) < 0.02 < distance(before, stock(X)) / 5
    applied.undo()
    assert torch.equal(model(X), stock(X))


@writes
@pytest.mark.parametrize("keep", [True, False])
@torch.no_grad()
def test_a_write_to_the_weight_or_its_parameter_raises(keep, write):
    model = network()
    held = model[0].weight
    optpipe.optimize(model, INT8, keep_originals=keep)
    before = model(X)
    weights = [model[0].weight, held, dict(model.named_parameters())["0.weight"]]
    for weight in weights + ([] if keep else [model.state_dict()["0.weight"]]):
        with pytest.raises(InputError, match=r"cannot be changed in place|keep_originals=False"):
            write(weight)
    assert torch.equal(model(X), before)


def merged(model):
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    peft.get_peft_model(model, config).merge_and_unload()


REPLACEMENTS = {
    "assignment": lambda model: setattr(model[0], "weight", nn.Parameter(NEW)),
    "data": lambda model: setattr(model[0].weight, "data", NEW),
    "parameter's data": lambda model: setattr(next(model.parameters()), "data", NEW),
    "state's data": lambda model: setattr(model.state_dict()["0.weight"], "data", NEW),
    "register": lambda model: model[0].register_parameter("weight", nn.Parameter(NEW)),
    "reset": lambda model: model[0].reset_parameters(),
    "accelerate": lambda model: set_module_tensor_to_device(model, "0.weight", "cpu", NEW),
    "functional": lambda model: torch.func.functional_call(model, {"0.weight": NEW}, X),
    "vector": lambda model: vector_to_parameters(torch.ones(16 * 17), model.parameters()),
    "ema": lambda model: EMAModel(network().parameters()).copy_to(model.parameters()),
    "parametrize": lambda model: parametrizations.weight_norm(model[0]),
    "merge": merged,
}


@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_replacing_the_weight_raises(replace):
    model = network()
    optpipe.optimize(model, INT8)
    with pytest.raises(InputError, match="cannot be changed in place"):
        replace(model)


def test_numpy_gets_a_read_only_array():
    model = network()
    optpipe.optimize(model, INT8)
    for weight in (model[0].weight, model.state_dict()["0.weight"]):
        with pytest.raises(ValueError, match="read-only"):
            weight.numpy()[0] = 1


def test_a_write_reaches_joined_layers_and_captured_graphs(device):
    model, other = (tiny_transformer(seed).to(device) for seed in (0, 1))
    profile = {"extends": "dit_fast", **INT8}
    applied, _ = optpipe.optimize(model, profile), optpipe.optimize(other, profile)
    assert distance(denoise(model), denoise(other)) > 0.5
    for name, weight in model.state_dict().items():
        weight.copy_(other.state_dict()[name])
    assert torch.equal(denoise(model), denoise(other))
    assert applied.stats.captures == 1


def test_copies_of_the_weight_are_plain_and_independent():
    stock, model, third = network(), network(), network()
    optpipe.optimize(model, INT8)
    assert distance(model[0].weight, stock[0].weight) < 0.01
    state, file = model.state_dict(), io.BytesIO()
    torch.save(state, file)
    third.load_state_dict(state, assign=True)
    assert type(third[0].weight) is type(nn.Parameter(model[0].weight)) is nn.Parameter
    for copied in (
        {name: weight.clone() for name, weight in state.items()},
        copy.deepcopy(state),
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        safetensors.torch.load(safetensors.torch.save(state)),
        third.state_dict(),
    ):
        assert type(copied["0.weight"]) is torch.Tensor
        assert torch.equal(copied["0.weight"], stock[0].weight)
        copied["0.weight"].zero_()
    assert torch.equal(model.state_dict()["0.weight"], stock[0].weight)


@torch.no_grad()
def test_a_copy_of_the_layer_guards_its_own_weight():
    model = network()
    optpipe.optimize(model, INT8)
    twin, before = copy.deepcopy(model[0]), model(X)
    assert torch.equal(twin(X), before)
    with pytest.raises(InputError):
        next(twin.parameters()).zero_()
    twin.state_dict()["weight"].zero_()
    assert torch.equal(twin(X), twin.bias.expand(16, 16)) and torch.equal(model(X), before)


def test_parameters_keep_their_names_flags_and_identity():
    model = network()
    before = dict(model.named_parameters())
    with optpipe.optimize(model, INT8):
        assert list(dict(model.named_parameters())) == list(before)
        model.requires_grad_(False).double().share_memory().zero_grad()
    for name, parameter in model.named_parameters():
        assert parameter is before[name] and type(parameter) is nn.Parameter
        assert parameter.dtype == torch.float64 and not parameter.requires_grad


@pytest.mark.parametrize("keep", [True, False])
@torch.no_grad()
def test_accelerate_moves_the_layer_without_its_original(keep):
    offloaded, dispatched = network(), network()
    for model in (offloaded, dispatched):
        optpipe.optimize(model, INT8, keep_originals=keep)
    before = offloaded(X)
    assert torch.equal(cpu_offload(offloaded, torch.device("cpu"))(X), before)
    add_hook_to_module(dispatched, AlignDevicesHook("meta", place_submodules=True))
    assert dispatched[0].weight_q.is_meta and next(dispatched.parameters()).numel() == 0


@pytest.mark.parametrize("keep", [True, False])
def test_offloading_to_disk(device, keep, tmp_path):
    model = tiny_transformer(num_layers=1).to(device)
    optpipe.optimize(model, INT8, keep_originals=keep)
    before = denoise(model)
    apply_group_offloading(
        model, torch.device(device), offload_type="leaf_level", offload_to_disk_path=str(tmp_path)
    )
    for _ in range(2):
        assert torch.equal(denoise(model, device=device), before)
