"""Whatever a user does to a pipeline after optimizing it, the result is stock's."""

import copy
import re

import peft
import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers import DiffusionPipeline, DiTPipeline
from diffusers.hooks import apply_group_offloading
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from peft.tuners.lora import LoraLayer

import optpipe
from optpipe.rules import Override
from optpipe.runtime.journal import Journal
from optpipe.runtime.weights import joined_view
from tests.support.calls import assert_agrees, denoise, distance, generate
from tests.support.models import tiny_pipeline, tiny_transformer, tiny_vae


class Twins:
    """A stock pipeline, and an optimized one that has already captured its graphs."""

    def __init__(self, device):
        self.stock, self.fast = tiny_pipeline().to(device), tiny_pipeline().to(device)
        self.applied = optpipe.optimize(self.fast, "dit_fast")
        self.latest = generate(self.fast)

    def change(self, action, alters_output=True, bound=2e-4):
        for pipe in (self.stock, self.fast):
            action(pipe)
        expected = generate(self.stock)
        for _ in range(2):
            assert_agrees(generate(self.fast), expected, bound)
        assert_agrees(denoise(self.fast.transformer), denoise(self.stock.transformer), bound)
        if alters_output:
            assert distance(expected, self.latest) > 0.005
        self.latest = expected


@pytest.fixture
def twins(device):
    return Twins(device)


def on_adapters(method, *args, **kwargs):
    def action(pipe):
        for layer in pipe.transformer.modules():
            if isinstance(layer, LoraLayer):
                getattr(layer, method)(*args, **kwargs)

    return action


def add_adapter(name, targets):
    def action(pipe):
        torch.manual_seed(len(name))
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        peft.inject_adapter_in_model(config, pipe.transformer, name)

    return action


def remove_adapters(pipe):
    for path, layer in list(pipe.transformer.named_modules()):
        if isinstance(layer, LoraLayer):
            pipe.transformer.set_submodule(path, layer.get_base_layer())


@pytest.mark.filterwarnings("ignore:Already found a")
@pytest.mark.parametrize(
    "targets", [["to_q"], ["to_v", "to_out.0", "net.0.proj", "norm1.linear", "pos_embed.proj"]]
)
def test_lora_is_loaded_swapped_scaled_fused_and_unloaded(twins, targets):
    twins.change(add_adapter("first", targets))
    twins.change(add_adapter("second", targets))
    twins.change(on_adapters("set_adapter", "first"))
    twins.change(on_adapters("set_scale", "first", 0.25))
    twins.change(on_adapters("merge"), alters_output=False)
    twins.change(on_adapters("unmerge"), alters_output=False)
    twins.change(on_adapters("enable_adapters", False))
    twins.change(on_adapters("enable_adapters", True))
    twins.change(on_adapters("merge", safe_merge=True), alters_output=False)
    twins.change(remove_adapters, alters_output=False)
    assert twins.applied.stats.fallbacks == 0


def test_weights_loaded_in_place_need_no_new_capture(twins):
    denoise(twins.fast.transformer)
    captures = twins.applied.stats.captures
    twins.change(lambda pipe: pipe.transformer.load_state_dict(tiny_transformer(1).state_dict()))
    twins.change(lambda pipe: pipe.vae.load_state_dict(tiny_vae(1).state_dict()))
    twins.change(lambda pipe: pipe.transformer.transformer_blocks[1].attn1.to_v.weight.data.neg_())
    assert twins.applied.stats.captures == captures
    twins.applied.undo()
    assert torch.equal(generate(twins.fast), generate(twins.stock))


def test_weights_that_move_are_followed_and_joined_again(twins, device):
    def assign(pipe):
        pipe.transformer.load_state_dict(tiny_transformer(1).to(device).state_dict(), assign=True)

    twins.change(assign)
    twins.change(lambda pipe: pipe.to(torch.float64), alters_output=False, bound=1e-6)
    attention = twins.fast.transformer.transformer_blocks[0].attn1
    layers = attention.to_q, attention.to_k, attention.to_v
    assert joined_view([layer.weight for layer in layers]).dtype == torch.float64
    assert twins.applied.stats.fallbacks == 0


def test_settings_and_components_that_change(twins, device):
    twins.change(lambda pipe: setattr(pipe.transformer.transformer_blocks[0].norm3, "eps", 1.0))
    twins.change(lambda pipe: pipe.transformer.transformer_blocks.pop(1))
    twins.change(lambda pipe: pipe.vae.register_to_config(scaling_factor=50.0))
    twins.change(lambda pipe: pipe.vae.enable_slicing(), alters_output=False)
    assert twins.applied.stats.fallbacks == 0
    twins.change(lambda pipe: setattr(pipe, "vae", tiny_vae(2).to(device)))
    assert "vae was replaced" in str(twins.applied.stats.reasons)
    twins.change(lambda pipe: setattr(pipe, "transformer", tiny_transformer(2).to(device)))
    assert "transformer was replaced" in str(twins.applied.stats.reasons)
    assert "eager" in twins.applied.report["cuda_graph"].note


@pytest.mark.parametrize(
    "edit",
    [
        lambda block: setattr(block.attn1, "residual_connection", True),
        lambda block: setattr(block.attn1, "rescale_output_factor", 2),
        lambda block: setattr(block.attn1.to_k, "bias", None) or block.attn1.to_v.bias.data.add_(1),
        lambda block: block.attn1.set_submodule("to_out.1", torch.nn.Tanh()),
        lambda block: block.ff.set_submodule("net.1", torch.nn.Tanh()),
        lambda block: block.ff.net.append(torch.nn.Tanh()),
    ],
)
def test_edits_inside_a_block(twins, edit):
    twins.change(lambda pipe: edit(pipe.transformer.transformer_blocks[0]))


def test_a_model_loaded_in_inference_mode(device):
    with torch.inference_mode():
        pipe = tiny_pipeline().to(device)
    expected = generate(pipe)
    with optpipe.optimize(pipe, "dit_fast", strict=True):
        assert_agrees(generate(pipe), expected)
    assert torch.equal(generate(pipe), expected)


@pytest.mark.parametrize(
    "path", ["transformer", "transformer.transformer_blocks.0.ff", "vae.decoder.mid_block"]
)
def test_hooks_fire_on_every_call_until_removed(twins, path):
    handles, fired = [], []

    def negate(module, args, output):
        fired.append(module)
        return -output if isinstance(output, torch.Tensor) else type(output)(-output[0])

    def add_hook(pipe):
        module = torch.nn.ModuleDict({"transformer": pipe.transformer, "vae": pipe.vae})
        handles.append(module.get_submodule(path).register_forward_hook(negate))

    twins.change(add_hook)
    assert f"{path} has a hook" in twins.applied.stats.reasons
    fired.clear()
    generate(twins.fast)
    assert len(fired) == (1 if path.startswith("vae") else 3)

    fallbacks = twins.applied.stats.fallbacks
    twins.change(lambda pipe: handles.pop(0).remove())
    assert twins.applied.stats.fallbacks == fallbacks


def test_a_custom_processor_is_really_called(twins):
    class Damped(AttnProcessor2_0):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs) / 2

    twins.change(lambda pipe: pipe.transformer.transformer_blocks[0].attn1.set_processor(Damped()))
    assert "Damped" in str(twins.applied.stats.reasons)


@pytest.mark.parametrize("kind", [Attention, torch.nn.Linear])
def test_a_patch_of_a_class_reaches_the_modules_that_we_override(twins, monkeypatch, kind):
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: stock(*args, **kwargs) / 2)
    twins.change(lambda pipe: None)
    monkeypatch.setattr(kind, "forward", stock)
    twins.change(lambda pipe: None)


def test_another_packages_override_is_not_bypassed(twins):
    class Negated(Override):
        def forward(self, *args):
            return -self.inner(*args)

    twins.change(lambda pipe: Negated(pipe.transformer.transformer_blocks[0].ff).install(Journal()))


def test_training_mode_and_gradients_get_the_stock_pass(twins, device):
    twins.fast.transformer.train()
    generate(twins.fast)
    assert "eval()" in str(twins.applied.stats.reasons)

    gradients = []
    for pipe in (twins.stock, twins.fast):
        one = torch.ones(1, dtype=torch.long, device=device)
        pipe.transformer.eval()(torch.ones(1, 4, 8, 8, device=device), one, one)[0].sum().backward()
        gradients.append(pipe.transformer.transformer_blocks[0].attn1.to_v.weight.grad)
    assert_agrees(*gradients)


def test_inference_mode_and_autocast(twins, device):
    with torch.inference_mode():
        twins.change(lambda pipe: None, alters_output=False)
        assert_agrees(generate(twins.fast, (1, 2)), generate(twins.stock, (1, 2)))
    assert_agrees(generate(twins.fast, (1, 2)), generate(twins.stock, (1, 2)))
    with torch.autocast(device, torch.bfloat16):
        assert_agrees(denoise(twins.fast.transformer), denoise(twins.stock.transformer), 0.02)
    assert "autocast" in str(twins.applied.stats.reasons)


def offload_models(pipe, device):
    if device == "cuda":
        pipe.enable_model_cpu_offload()
    else:
        for model in (pipe.transformer, pipe.vae):
            cpu_offload_with_hook(model, device)


def offload_layers(pipe, device):
    for model in (pipe.transformer, pipe.vae):
        cpu_offload(model, device)


def offload_groups(pipe, device):
    apply_group_offloading(pipe.transformer, torch.device(device), offload_type="leaf_level")


@pytest.mark.parametrize("offload", [offload_models, offload_layers, offload_groups])
@pytest.mark.parametrize("optimize_first", [True, False])
def test_offloading_in_either_order(device, offload, optimize_first):
    pipe = tiny_pipeline().to(device)
    expected = generate(pipe)
    if optimize_first:
        applied = optpipe.optimize(pipe, "dit_fast")
        generate(pipe)
        offload(pipe, device)
    else:
        offload(pipe, device)
        applied = optpipe.optimize(pipe, "dit_fast")
    for _ in range(3):
        assert_agrees(generate(pipe), expected)
    assert re.search("offloaded|hook", f"{applied.report} {applied.stats.reasons}")
    applied.undo()
    assert_agrees(generate(pipe), expected)


def test_a_deep_copy_is_stock_and_independent(twins):
    clone = copy.deepcopy(twins.fast)
    twins.fast.transformer.load_state_dict(tiny_transformer(1).state_dict())
    assert_agrees(generate(clone), twins.latest)
    assert type(clone) is type(type(twins.fast)(**clone.components)) is DiTPipeline
    applied = optpipe.optimize(clone, "dit_fast", strict=True)
    assert_agrees(generate(clone), twins.latest)
    assert "whole loop" in applied.report["cuda_graph"].note


def test_a_saved_pipeline_loads_in_stock_diffusers(twins, device, tmp_path):
    twins.fast.save_pretrained(tmp_path)
    loaded = DiffusionPipeline.from_pretrained(tmp_path).to(device)
    assert type(loaded) is DiTPipeline
    assert torch.equal(generate(loaded), generate(twins.stock))


def test_torch_compile_traces_the_optimized_denoiser(twins):
    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    compiled = torch.compile(twins.fast.transformer, backend=backend, fullgraph=True)
    assert_agrees(denoise(compiled), denoise(twins.stock.transformer))
    assert "optpipe.gated_adaptive_norm" in graphs[0]
