"""Experts and routers under fuse_kernels. The oracle is the stock model."""

import copy
import importlib
import re
from collections import Counter
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import optpipe
from optpipe.kernels import dispatch
from optpipe.kernels.experts import gemv, grouped, routing
from optpipe.kernels.experts.expert_matmul import expert_matmul
from optpipe.kernels.experts.routing import top_experts
from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import Monitor
from optpipe.transforms.experts.fused import FusedExperts, FusedRouter
from optpipe.transforms.experts.routers import learn_routing
from optpipe.transforms.experts.stacked import has_known_form, is_experts
from tests.support import fake_graphs
from tests.support.llamas import assert_same_text, generate, prompts
from tests.support.mixtures import mixture
from tests.support.models import randomize

KERNELS = {"rules": [{"simplify_blocks": {"optional": True}}, "fuse_kernels"]}


@pytest.fixture
def launches(triton_device, monkeypatch):
    counts = Counter()
    for kernel in expert_matmul, top_experts:

        def counted(*args, name=kernel.name, launcher=kernel.launcher):
            counts[name] += 1
            return launcher(*args)

        monkeypatch.setattr(kernel, "launcher", counted)
    if triton_device == "cpu":  # The interpreter's time goes by the number of programs.
        fake_graphs.see_kernels(monkeypatch)
        monkeypatch.setattr(gemv, "FLOAT_TILING", gemv.Tiling(64, 1))
    return counts


def block_of(model):
    return next(m for m in model.modules() if any(map(is_experts, m.children())))


@torch.no_grad()
def assert_as_stock(block, stock, device):
    x = torch.randn(1, 2, 64, generator=torch.Generator().manual_seed(0)).to(device)
    torch.testing.assert_close(block(x), stock(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral"])
def test_steps_with_new_routings_replay_one_graph(triton_device, launches, family):
    model = mixture(family).to(triton_device)
    expected = generate(model, (3,), 4)
    applied = optpipe.optimize(model, "llm_fast", strict=True)
    assert_same_text(generate(model, (3,), 4), expected)
    assert applied.stats.captures == 1
    assert launches["expert_matmul"] == 2 * launches["top_experts"] > 2
    applied.undo()
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("file", "result", "experts"), [(gemv, 5, 9), (grouped, 6, 10), (routing, 1, 11)]
)
def test_a_program_that_is_wrong_on_first_use_is_not_used(
    triton_device, launches, monkeypatch, file, result, experts
):
    """No other test has so many experts, so this is their first use."""

    def launch_wrongly(program, grid, *args, **options):
        dispatch.launch(program, grid, *args, **options)
        if len(args) > result:
            args[result].mul_(0.8)

    monkeypatch.setattr(file, "launch", launch_wrongly)
    monkeypatch.setattr(dispatch, "_failures", {})
    model = mixture(num_experts=experts).to(triton_device)
    expected, applied = generate(model, (3,), 2), optpipe.optimize(model, KERNELS)
    assert_same_text(generate(model, (3,), 2), expected)
    assert ["differs from PyTorch's" in reason for reason in applied.stats.reasons] == [True]


@torch.no_grad()
def test_biases_clamps_and_transposed_weights(triton_device, launches):
    model = mixture("GptOss").to(triton_device)
    stock = copy.deepcopy(model)
    optpipe.optimize(model, KERNELS)
    assert_as_stock(block_of(model), block_of(stock), triton_device)
    assert launches == {"expert_matmul": 2, "top_experts": 1}


@torch.no_grad()
def test_a_call_can_still_ask_for_the_routers_logits(triton_device, launches):
    model, inputs = mixture().to(triton_device), prompts((3, 2), triton_device)
    expected = model(**inputs, output_router_logits=True)
    optpipe.optimize(model, KERNELS)
    actual = model(**inputs, output_router_logits=True)
    real = inputs["attention_mask"].flatten() > 0
    torch.testing.assert_close(actual.router_logits[0][real], expected.router_logits[0][real])
    assert launches["top_experts"] == 1


CHANGES = {
    "top k": lambda block: setattr(block.gate, "top_k", 3),
    "no normalizing": lambda block: setattr(block.gate, "norm_topk_prob", False),
    "activation": lambda block: setattr(block.experts, "act_fn", nn.GELU()),
    "hook": lambda block: block.experts.act_fn.register_forward_hook(lambda *x: 2 * x[2]),
    "weights": lambda block: block.experts.down_proj.data.neg_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_act_as_in_stock(triton_device, launches, change):
    model = mixture().to(triton_device)
    stock = copy.deepcopy(model)
    optpipe.optimize(model, KERNELS)
    for each in model, stock:
        CHANGES[change](block_of(each))
    assert_as_stock(block_of(model), block_of(stock), triton_device)
    assert launches["expert_matmul"] == 2


def test_gradients_are_stocks(triton_device, launches):
    model, tokens = mixture().to(triton_device), prompts((3,), triton_device)["input_ids"]
    stock = copy.deepcopy(model)
    optpipe.optimize(model, KERNELS)
    for each in model, stock:
        each(tokens, labels=tokens).loss.backward()
    gradients = (block_of(each).experts.down_proj.grad for each in (model, stock))
    torch.testing.assert_close(*gradients)
    assert not launches


@torch.no_grad()
def test_a_lora_on_the_experts_counts(triton_device, launches):
    model, inputs = mixture().to(triton_device), prompts((2,), triton_device)
    stock, plain = copy.deepcopy(model), model(**inputs).logits
    optpipe.optimize(model, KERNELS)
    for each in model, stock:
        torch.manual_seed(0)
        settings = {"target_parameters": ["experts.down_proj"], "init_lora_weights": False}
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[], **settings), each)
    expected = stock(**inputs).logits
    torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(expected, plain, atol=1e-3)


def test_experts_and_routers_that_compute_something_else_are_left():
    block = block_of(model := mixture())

    class Louder(type(block.experts)):
        def forward(self, *args):
            return 1.01 * super().forward(*args)

    class Scaled(type(block.gate)):
        def forward(self, x):
            logits, shares, chosen = super().forward(x)
            return logits, 1.05 * shares, chosen

    assert learn_routing(block.gate) and has_known_form(block.experts)
    block.experts.__class__, block.gate.__class__ = Louder, Scaled
    assert not learn_routing(block.gate)
    report = optpipe.optimize(model, "llm_int8").report
    assert "Louder are of an unknown form" in report["fuse_kernels"].note
    assert "2 stacks of experts of an unknown form" in report["quantize"].note


def classes_in_transformers():
    """Each class of experts, with those of the routers in its file and the configs they take."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        text = path.read_text("utf-8")
        if names := re.findall(r"@use_experts_implementation.*\nclass (\w+)", text):
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            routers = re.findall(r"class (\w+Router)\(", text)
            yield module, [getattr(module, name) for name in (*names, *routers)]


def built_small(module, kind):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 16}
    counts = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16)
    counts |= {"moe_num_experts": 16, "num_experts_per_tok": 2}
    for name in (name for name in vars(module) if re.fullmatch(r"(?!PreTrained)\w+Config", name)):
        try:
            config = getattr(module, name)().get_text_config()
            for key, value in (sizes | counts).items():
                setattr(config, key, value)
            config._experts_implementation = "eager"
            with torch.device("meta"):
                size = sum(weight.numel() for weight in kind(config).parameters())
            if size < 10**6:
                return randomize(kind(config))
        except Exception:
            continue
    return None


@pytest.mark.sweep
@torch.no_grad()
def test_every_class_that_we_take_equals_its_own_eager_forward(triton_device, launches):
    taken, x = Counter(), 30 * torch.randn(1, 16, generator=torch.Generator().manual_seed(0))
    for module, kinds in classes_in_transformers():
        for part in filter(None, (built_small(module, kind) for kind in kinds)):
            if is_experts(part):
                assert has_known_form(part), part
                fused, arguments = FusedExperts(part, Monitor(True)), (x, [[3, 1]], [[0.7, 0.2]])
            elif routing := learn_routing(part):
                fused, arguments = FusedRouter(part, Monitor(True), routing), (x / 30,)
            else:
                continue
            arguments = [torch.as_tensor(each, device=triton_device) for each in arguments]
            expected = part.to(triton_device)(*arguments)
            fused.install(Journal())
            torch.testing.assert_close(part(*arguments), expected, atol=1e-4, rtol=1e-4)
            taken[type(fused)] += 1
    print(taken)
    assert launches["expert_matmul"] == 2 * taken[FusedExperts] >= 90
    assert launches["top_experts"] == taken[FusedRouter] >= 15
