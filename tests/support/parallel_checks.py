"""What each of two ranks checks. The oracle is the stock model, whole, in the same process."""

import copy
import logging
from contextlib import contextmanager

import pytest
import torch
import transformers
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from peft import LoraConfig
from torch import distributed
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

import optpipe
from optpipe.errors import InputError
from optpipe.families.decoder.fused import FusedLanguageModel
from optpipe.families.flux.fused import FusedFlux
from optpipe.runtime import ranks
from optpipe.transforms.decode.decoding import Steps
from tests.support import llamas
from tests.support.calls import assert_agrees, distance
from tests.support.mixtures import mixture
from tests.support.models import randomize
from tests.support.text_harness import shrink_random_llamas
from tests.support.text_to_image import TEXT_WIDTH, paint, tiny_flux

CHECKS = {}
ALONE = {"rules": ["parallel"]}
LOSSLESS = ["concat_qkv", "simplify_blocks", "hoist_conditioning", "fuse_kernels"]
GRAPHS = ["compile", "delete_passes", "cache_static_model", "cuda_graph"]
THRESHOLDS = (0.5, 5)
MIXTURES = ("Qwen3Moe", "Mixtral")
MODELS = {
    "llama": ("Llama", {"vocab_size": 98}),
    "tied": ("Llama", {"vocab_size": 98, "tie_word_embeddings": True, "pad_token_id": 60}),
    "odd": ("Llama", {"intermediate_size": 81, "attention_bias": True, "mlp_bias": True}),
    "odd_tied": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"vocab_size": 98, "head_dim": 16}),
    "phi3": ("Phi3", {"vocab_size": 98}),
}


def check(function):
    CHECKS[function.__name__] = function
    return function


def save_models(folder):
    for name, (family, settings) in MODELS.items():
        llamas.tiny(family, **settings).save_pretrained(folder / name)
    for family in MIXTURES:
        mixture(family, vocab_size=98).save_pretrained(folder / family)


def load(source, profile="parallel", **options):
    return optpipe.load(source, profile=profile, dtype="float32", **options)


def generate(model, **options):
    return llamas.generate(model, (5, 3), 3, **options)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def held(model):
    """A storage that cannot be resized is the mapped file, of which a rank reads only its part."""
    parts = (p.to_local() if isinstance(p, DTensor) else p for p in model.parameters())
    return sum(s.nbytes() if (s := p.untyped_storage()).resizable() else p.nbytes for p in parts)


@contextmanager
def logged():
    handler, lines = logging.Handler(), []
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("optpipe").addHandler(handler)
    yield lines
    logging.getLogger("optpipe").removeHandler(handler)


@check
def weights_are_split_under_each_rule(folder, monkeypatch):
    whole, model = load(folder / "llama", None), load(folder / "llama")
    expected = generate(whole)
    assert held(model) < 0.6 * held(whole)
    fused, steps = (
        count_calls(monkeypatch, *at) for at in ((FusedLanguageModel, "compute"), (Steps, "run"))
    )
    for name in ("parallel", "concat_qkv", "simplify_blocks", "fuse_kernels", "preallocate_cache"):
        fused.clear()
        steps.clear()
        profile = {"rules": list({"parallel", name})}
        with logged() as lines, optpipe.optimize(model, profile, strict=True) as applied:
            assert {entry.status for entry in applied.report} == {"applied"}
            llamas.assert_same_text(generate(model), expected)
        assert bool(fused) == (name in ("simplify_blocks", "fuse_kernels"))
        assert bool(steps) == (name == "preallocate_cache")
        assert any("stay split across 2 ranks" in line for line in lines) == (ranks.rank() == 0)
    llamas.assert_same_text(generate(model), expected)

    profile = {"extends": "parallel", "rules": GRAPHS}
    with optpipe.optimize(model, profile, strict=True) as applied:
        llamas.assert_same_text(generate(model), expected)
        with pytest.raises(InputError, match="only its own part"):
            model.save_pretrained(folder / "never")
    assert {applied.report[name].status for name in GRAPHS} == {"skipped"}
    assert all("parallel splits" in applied.report[name].note for name in ("compile", "cuda_graph"))
    assert applied.stats.captures == 0
    model.save_pretrained(folder / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "saved").to(model.device)
    torch.testing.assert_close(saved.state_dict(), whole.state_dict(), rtol=0, atol=0)


@check
def other_language_models(folder, monkeypatch):
    for name in list(MODELS)[1:]:
        whole, model = load(folder / name, None), load(folder / name)
        assert held(model) < 0.7 * held(whole)
        with optpipe.optimize(model, "parallel") as applied:
            llamas.assert_same_text(generate(model), generate(whole))
            assert not applied.stats.fallbacks
            assert applied.report.tiers == {"model": "stock" if name == "phi3" else "fused"}
            tokens = torch.arange(97, device=model.device)[None]
            assert_agrees(model(tokens).logits, whole(tokens).logits)
        note = applied.report["preallocate_cache"].note
        assert ("transformers' tensor-parallel layers" in note) == (name == "phi3")
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == ("tied" in name)


@check
def experts_are_split_inside_fused_blocks(folder, monkeypatch):
    int8 = {"extends": "parallel", "rules": [{"quantize": {"format": "int8"}}]}
    for family in MIXTURES:
        whole, model = load(folder / family, None), load(folder / family)
        expected = generate(whole)
        # Newer releases of transformers leave every expert whole on each rank.
        is_split = "moe_tp_experts" in model.tp_plan.values()
        assert (held(model) < 0.6 * held(whole)) == is_split
        with optpipe.optimize(model, "parallel", strict=True) as applied:
            assert applied.report["fuse_kernels"].sites == (
                "model.model",
                "model.model.layers.0.mlp",
            )
            llamas.assert_same_text(generate(model), expected)
        with optpipe.optimize(model, int8, strict=True):
            experts = model.model.layers[0].mlp.experts
            stack = (experts.experts if is_split else experts).down_proj
            assert stack.weight_q.shape[-1] == (32 if is_split else 64)
            assert 0 < distance(generate(model).logits[0], expected.logits[0]) < 0.05
        llamas.assert_same_text(generate(model), expected)
        if torch.__version__ < "2.13":  # In 2.11 stock cannot gather a gate and up stack either.
            continue
        model.save_pretrained(folder / f"saved {family}")
        saved = load(folder / f"saved {family}", None)
        torch.testing.assert_close(saved.state_dict(), whole.state_dict(), rtol=0, atol=0)


@check
def random_weights_do_not_depend_on_the_ranks(folder, monkeypatch):
    shrink_random_llamas(monkeypatch)
    whole, model = (load("random:llama-2-70b", p, layers=2) for p in (None, "parallel"))
    assert held(model) < 0.7 * held(whole)
    optpipe.optimize(model, "parallel", strict=True)
    llamas.assert_same_text(generate(model), generate(whole))
    monkeypatch.setenv("INFERENCE_OPTIMIZE", "off")
    assert held(load("random:llama-2-70b", layers=2)) == held(whole)


@check
def split_weights_are_quantized(folder, monkeypatch):
    def logits(model):
        with torch.no_grad():
            return model(torch.arange(40, device=model.device)[None]).logits

    whole, model = load(folder / "llama", None), load(folder / "llama")
    stock = logits(whole)
    for format in ("int8", "fp8"):
        # Layers split by their inputs get a scale for each rank, and so round differently.
        for exclude in (["o_proj", "down_proj"], []):
            rule = {
                "quantize": {"format": format, "exclude": exclude or ["mlp"] * (format == "fp8")}
            }
            with optpipe.optimize(whole, {"extends": "auto", "rules": [rule]}) as alone:
                expected = logits(whole)
            with optpipe.optimize(model, {"extends": "parallel", "rules": [rule]}) as applied:
                actual = logits(model)
                generate(model)
            assert not applied.stats.fallbacks
            assert 0 < distance(actual, stock) < 1.2 * distance(expected, stock)
            if format == "int8":
                assert applied.report["quantize"].sites == alone.report["quantize"].sites
            if format == "int8" and exclude:
                assert_agrees(actual, expected)
    assert_agrees(logits(model), stock)
    profile = {"extends": "llm_int8", "rules": ["parallel"]}
    optpipe.optimize(model, profile, strict=True, keep_originals=False)
    assert 0 < distance(logits(model), stock) < 0.03


@check
def ranks_generate_one_text(folder, monkeypatch):
    whole, model = load(folder / "llama", None), load(folder / "llama")
    without = optpipe.optimize(model, "auto").report
    assert {entry.status for entry in without} == {"skipped"}
    assert "(add parallel)" in without["simplify_blocks"].note
    optpipe.optimize(model, "parallel")
    options = llamas.prompts((5, 3), model.device) | {"do_sample": True, "max_new_tokens": 4}
    torch.manual_seed(0)
    expected = whole.generate(**options)
    torch.manual_seed(ranks.rank())
    assert torch.equal(model.generate(**options), expected)
    llamas.assert_same_text(generate(model, num_beams=2), generate(whole, num_beams=2))
    for mistake, message in (
        (llamas.prompts((5, 3), model.device, seed=ranks.rank()), "different input_ids"),
        ({"max_new_tokens": 2 + ranks.rank()}, "different settings"),
        ({"max_time": 1.0}, "Use max_new_tokens"),
    ):
        with pytest.raises(InputError, match=message):
            model.generate(**options | mistake)
    with pytest.raises(InputError, match="different input_ids"):
        model(torch.tensor([[1 + ranks.rank()]], device=model.device))
    with pytest.raises(InputError, match="no gradient"):
        model(torch.tensor([[1]], device=model.device)).logits.sum().backward()


def flux():
    ranks.join()
    return tiny_flux(num_single_layers=1).to(ranks.local_device())


def draw(pipe, **arguments):
    generator = torch.Generator().manual_seed(7)
    text, negative = torch.randn(2, 2, 6, TEXT_WIDTH, generator=generator).to(pipe.device)
    prompts = {"prompt_embeds": text, "negative_prompt_embeds": negative}
    return paint(
        pipe, batch=2, **prompts | {"width": 24, "steps": 2, "output_type": "latent"} | arguments
    )


@check
def tokens_are_split_under_each_rule(folder, monkeypatch):
    pipe = flux()
    expected, attributes = draw(pipe), [sorted(vars(m)) for m in pipe.transformer.modules()]
    fused = count_calls(monkeypatch, FusedFlux, "other_blocks")
    for name in ("parallel", *LOSSLESS):
        fused.clear()
        with optpipe.optimize(pipe, {"rules": list({"parallel", name})}, strict=True) as applied:
            assert {entry.status for entry in applied.report} == {"applied"}
            assert_agrees(draw(pipe), expected)
        assert bool(fused) == (name in LOSSLESS[1:])
    with optpipe.optimize(pipe, ALONE):
        shares = count_calls(monkeypatch, distributed, "all_gather")
        draw(pipe)
    assert shares[-1][1].shape == (2, 12, 16)  # Of 24 tokens.
    shares.clear()
    assert torch.equal(draw(pipe), expected)
    assert not shares
    assert [sorted(vars(m)) for m in pipe.transformer.modules()] == attributes

    images = draw(pipe, output_type="pt")
    rules = [
        {name: {"components": ["transformer"]}} if name == "compile" else name for name in GRAPHS
    ]
    with optpipe.optimize(pipe, {"extends": "parallel", "rules": rules}, strict=True) as applied:
        assert_agrees(draw(pipe, output_type="pt"), images)
    assert applied.stats.captures == 1
    assert [applied.report[name].sites for name in GRAPHS] == [(), (), (), ("vae.decoder",)]
    assert all("parallel splits" in applied.report[name].note for name in ("compile", "cuda_graph"))


@check
def lossy_rules_give_the_result_of_one_process(folder, monkeypatch):
    pipe, skips = flux(), set()
    caches = [{"cache_steps": {"threshold": t, "first_steps": 1}} for t in THRESHOLDS]
    for base, rules in [("auto", [rule]) for rule in caches] + [
        ("auto", [{"quantize": {"format": "int8"}}]),
        ("turbo", []),
    ]:
        with optpipe.optimize(pipe, {"extends": base, "rules": rules}) as alone:
            expected = draw(pipe, steps=5)
        profile = {"extends": base, "rules": [*rules, "parallel"]}
        with optpipe.optimize(pipe, profile, strict=True) as applied:
            assert_agrees(draw(pipe, steps=5), expected)
        if rules and rules[0] in caches:
            assert applied.report["cache_steps"].note == alone.report["cache_steps"].note
            skips.add(alone.report["cache_steps"].note)
    assert len(skips) == len(THRESHOLDS), skips


@check
def real_uses_of_flux(folder, monkeypatch):
    pipe = flux()
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_q", "proj_out"]))
    randomize(pipe.transformer)
    guided = {"true_cfg_scale": 2.0, "joint_attention_kwargs": {"scale": 0.5}}
    torch.manual_seed(0)
    controlled = {
        "hidden_states": torch.randn(1, 8, 16),
        "encoder_hidden_states": torch.randn(1, 4, TEXT_WIDTH),
        "pooled_projections": torch.randn(1, 16),
        **dict.fromkeys(("timestep", "guidance"), torch.rand(1)),
        "img_ids": torch.rand(8, 3) * 9,
        "txt_ids": torch.rand(4, 3) * 9,
        "controlnet_block_samples": [torch.randn(1, 8, 32)],
        "controlnet_single_block_samples": [torch.randn(1, 8, 32)],
    }
    controlled = tree_map(lambda x: x.to(pipe.device), controlled)
    unseeded = {
        "prompt_embeds": controlled["encoder_hidden_states"],
        "pooled_prompt_embeds": controlled["pooled_projections"],
        **{"height": 8, "width": 8, "num_inference_steps": 1, "output_type": "latent"},
    }

    def results(seed):
        torch.manual_seed(seed)
        with torch.no_grad():
            return pipe(**unseeded)[0], pipe.transformer(**controlled).sample, draw(pipe, **guided)

    expected = results(0)
    for profile in (ALONE, "parallel"):
        with optpipe.optimize(pipe, profile, strict=True):
            for pair in zip(results(ranks.rank()), expected, strict=True):
                assert_agrees(*pair)
            for mistake, message in (
                ({"seed": ranks.rank()}, "different hidden_states"),
                ({"steps": 2 + ranks.rank()}, "different settings"),
                ({"height": 12, "width": 12}, "image's 9 tokens among 2"),
                (
                    {"prompt_embeds": torch.ones(2, 7, TEXT_WIDTH, device=pipe.device)},
                    "prompt's 7 tokens among 2",
                ),
            ):
                with pytest.raises(InputError, match=message):
                    draw(pipe, **mistake)


@check
def a_later_change_to_flux_is_a_reported_fallback(folder, monkeypatch):
    class Custom(FluxAttnProcessor):
        pass

    def centre(module, inputs, tokens):
        return tokens - tokens.mean(1, keepdim=True)

    for change in (
        lambda model: model.set_attn_processor(Custom()),
        lambda model: model.x_embedder.register_forward_hook(centre),
    ):
        pipe = flux()
        stock, applied = copy.deepcopy(pipe), optpipe.optimize(pipe, "parallel")
        change(pipe.transformer)
        change(stock.transformer)
        assert_agrees(draw(pipe), draw(stock))
        assert any("every rank computes every token" in why for why in applied.stats.reasons)
