"""`optpipe.compare`. Weights are random, except in the demo."""

import base64
import io
import itertools
import random
import re
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from diffusers import DDPMScheduler
from PIL import Image
from torch import nn

import optpipe
from optpipe.engine import profile_of
from optpipe.errors import InputError
from optpipe.measure.rounds import Visit
from optpipe.profile import resolved
from optpipe.tune import bench
from tests.support import llamas
from tests.support.cli_harness import break_the_rewrite
from tests.support.comparing import Scale, compare, draw, embed, measures, scaling, scaling_in_place
from tests.support.models import tiny_pipeline


def test_importing_it_needs_no_torch():
    script = "import sys, optpipe; optpipe.compare; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("call", "measure"),
    [
        (draw, "PSNR"),
        (lambda pipe: draw(pipe).images[1], "PSNR"),
        (lambda pipe: [draw(pipe, output_type="np").images], "PSNR"),
        (lambda pipe: draw(pipe, output_type="np").images.ravel() - 0.5, "relative error"),
    ],
)
def test_a_sampler_is_judged_by_its_steps(device, monkeypatch, call, measure):
    pipe = tiny_pipeline().to(device, torch.bfloat16)
    right = compare(pipe, "dit_fast", call)
    assert right and right.changed and not right.identical and right.stats.captures
    assert measure in measures(right) and 0 < measures(right)["denoiser, in nudges"] < 4
    break_the_rewrite(monkeypatch)
    assert "the denoiser's error at step" in repr(compare(pipe, "dit_fast", call))


def test_a_picture_outside_the_limit_passes_if_a_nudge_moves_stock_as_far(monkeypatch):
    monkeypatch.setitem(resolved._IMAGE_ROUNDING, "float32", resolved.Tolerance(150, 0.001))
    pipe = tiny_pipeline()
    pipe.scheduler = DDPMScheduler()
    call = lambda pipe: pipe([1], num_inference_steps=4, output_type="np")  # noqa: E731
    result = compare(pipe, scaling(1 + 2**-20, path="transformer.proj_out_2"), call)
    assert result and measures(result)["PSNR"] < 150 and "nudge" in result.notes[0]


def test_a_flipped_level_in_an_8_bit_picture_is_not_damage():
    profile = scaling(1 + 2**-17, path="vae.decoder.conv_out")
    result = compare(tiny_pipeline(), profile, lambda p: p([1] * 8 + [2], num_inference_steps=1))
    assert result, result
    damaged = compare(tiny_pipeline(), scaling(1.05, path="vae.decoder.conv_out"), draw)
    assert "the VAE's error" in repr(damaged)


@pytest.mark.parametrize("scale", [lambda x: x / 255, lambda x: x / 127.5 - 1, np.float32])
def test_an_8_bit_picture_is_still_one_as_floats(scale):
    pipe, last = tiny_pipeline(), "vae.decoder.conv_out"

    @pipe.vae.decoder.conv_out.register_forward_hook
    def put_one_value_just_below_a_level(module, args, output):
        output[:, 0, 0, 0] = 200.5 / 127.5 - 1 - 2e-6

    def call(pipe):
        return scale(np.asarray(draw(pipe).images))

    result = compare(pipe, scaling(1 + 2**-17, path=last), call)
    assert result and not result.identical and "PSNR" in measures(result)
    assert not compare(pipe, scaling(1.05, path=last), call)


def test_the_demo_shows_a_table_and_pictures():
    pipe = optpipe.load("demo", device="cpu")
    result = compare(pipe, "auto", lambda pipe: {"<b>": pipe([0], num_inference_steps=2).images})
    assert re.search(r"^stock +[\d.]+ m?s +1.00x +[\d.,]+ MiB$", str(result), re.MULTILINE)
    assert all(text in str(result) for text in ("PSNR", ">= 60.0 dB", "concat_qkv", "auto passed"))
    page = result._repr_html_()
    assert "result[&#x27;&lt;b&gt;&#x27;]" in page
    (source,) = re.findall('base64,(.*?)"', page)
    assert Image.open(io.BytesIO(base64.b64decode(source))).width > 3 * 64


def test_rounding_passes_and_the_profiles_tolerance_counts(net):
    errors = measures(compare(net, scaling(1.0001), embed))
    assert errors.pop("worst column") < 1e-4
    assert errors == {"relative error": pytest.approx(1e-4, rel=0.01)}
    assert compare(net, scaling(1.0001), embed) and not compare(net, scaling(1.002), embed)
    assert compare(net, scaling(1.002) | {"tolerance": {"max_relative_error": 0.01}}, embed)


def test_a_failed_assert_explains_itself(net):
    with pytest.raises(AssertionError, match="result: relative error 0.5 is above max_relative"):
        assert compare(net, scaling(1.5), embed)


def test_a_later_call_is_judged_too_and_a_reused_buffer_hides_nothing(net):
    buffer = torch.empty(64, 32)
    assert not compare(net, scaling(2, from_call=1), lambda net: buffer.copy_(embed(net)))


def test_a_call_that_is_not_repeatable_is_not_called_damage(net):
    generator, given = torch.Generator(), torch.ones(4, 8)
    for call in lambda net: net(torch.randn(4, 8, generator=generator)), lambda n: n(given.mul_(2)):
        result = compare(net, scaling(1), call)
        assert not (result or result.repeatable or result.errors)
        assert "not repeatable in stock" in repr(result)


def test_a_part_that_varies_in_stock_is_named_and_held_to_the_profiles_limit(net):
    ticks = itertools.count()
    call = lambda net: {"vectors": embed(net), "seconds": 1 + 1e-5 * next(ticks)}  # noqa: E731
    result = compare(net, scaling(1), call)
    assert result and "differ a little in result.seconds," in result.notes[0]
    assert not compare(
        net, scaling(1) | {"tolerance": {"max_relative_error": 1e-6}}, call
    ).repeatable


def test_a_call_that_uses_up_its_input_is_told_so(net):
    given = {"x": torch.ones(4, 8)}
    with pytest.raises(KeyError, match="worked once in stock"):
        compare(net, scaling(1), lambda net: net(given.pop("x")))


@pytest.mark.parametrize("undoes", [False, True])
def test_a_call_that_optimizes_is_refused_and_leaves_nothing(net, undoes):
    def call(net):
        applied, vectors = optpipe.optimize(net, scaling(2)), embed(net)
        if undoes:
            applied.undo()
        return vectors

    with pytest.raises(InputError, match="Leave that to compare"):
        compare(net, scaling(3), call)
    assert profile_of(net) is None and not net._forward_hooks


def test_a_call_that_casts_the_model_gets_that_dtypes_limit(net):
    assert compare(net, scaling(1.05), lambda net: net.bfloat16()(torch.randn(64, 8).bfloat16()))


def test_a_changed_choice_says_how_to_tell_rounding_from_damage(net):
    result = compare(net, scaling(-1), lambda net: embed(net).argmax(-1))
    assert not result and "return the scores" in result.notes[0]


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda x: None, "nothing to compare"),
        (lambda x: {"a": [], "b": "", "c": x[:0]}, "nothing to compare"),
        (lambda x: (object(), 16000), "result[0] is of type object"),
        (lambda x: __file__, "a file's name"),
        (lambda x: x * torch.nan, "NaN or infinity in stock too"),
    ],
)
def test_what_cannot_be_compared_never_passes(net, wrap, message):
    result = compare(net, scaling(1), lambda net: wrap(embed(net)))
    assert not result and result.repeatable and message in repr(result)


def test_a_result_may_nest_32_deep_and_not_contain_itself(net):
    def nested(net, depth):
        return {"inner": nested(net, depth - 1)} if depth else embed(net)

    def circular(net):
        result = [embed(net)]
        result += [result, SimpleNamespace(parent=result)]
        return result

    assert compare(net, scaling(1), lambda net: nested(net, 32))
    for call in (lambda net: nested(net, 33), circular):
        with pytest.raises(InputError, match="more than 32 deep, or contains itself"):
            compare(net, scaling(1), call)


def test_nan_another_shape_and_a_lasting_change_fail(net):
    assert "NaN" in repr(compare(net, scaling("nan"), embed))
    assert "against" in repr(compare(net, scaling(0), lambda net: embed(net).nonzero()))
    assert "for good" in repr(compare(net, scaling(2, for_good=True), embed))


def test_a_profile_that_changes_nothing_says_so(net):
    for profile in "auto", "stock":
        result = compare(net, profile, embed)
        assert not result.changed and "changed nothing" in repr(result)


def test_a_slowdown_is_reported_as_one(net, monkeypatch):
    visit = lambda _, profile: Visit(*((3.0, 2**20) if profile.rules else (1.0, 2**21)))  # noqa: E731
    monkeypatch.setattr(bench.Stopwatch, "visit", visit)
    result = optpipe.compare(net, scaling(1), embed)
    assert (result.speedup, result.within_noise) == (pytest.approx(1 / 3), False)
    assert (result.stock.memory_bytes, result.optimized.memory_bytes) == (2**21, 2**20)
    assert "3.00x SLOWER" in repr(result)


def random_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("failing_call", [0, 2, 5, None])
def test_everything_is_left_as_it_was(failing_call):
    pipe, calls = tiny_pipeline(), itertools.count()
    kind, weights = type(pipe), {k: v.clone() for k, v in pipe.transformer.state_dict().items()}
    before = random_states()

    def call(pipe):
        if next(calls) == failing_call:
            raise KeyboardInterrupt
        return draw(pipe), random.random(), np.random.rand()

    profile = {"extends": "auto", "rules": [{"quantize": {"format": "int8"}}]}
    if failing_call is None:
        result = compare(pipe, profile, call)
        assert result.repeatable and result.report["quantize"].sites
    else:
        with pytest.raises(KeyboardInterrupt):
            compare(pipe, profile, call)
    assert (type(pipe), profile_of(pipe), random_states()) == (kind, None, before)
    torch.testing.assert_close(pipe.transformer.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize("fails", [False, True])
def test_a_model_in_training_mode_keeps_its_running_statistics(net, fails):
    net.append(nn.BatchNorm1d(32)).train()
    before = {name: value.clone() for name, value in net.state_dict().items()}
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        assert compare(net, scaling(1), lambda net: (embed(net), 1 / (not fails)))
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)


def test_a_file_in_memory_is_compared_whole_and_a_failure_says_what_to_return(net):
    def encode(net):
        np.save(file := io.BytesIO(), embed(net))
        return file

    assert compare(net, scaling(1), encode).identical
    assert "not their encoding" in repr(compare(net, scaling(1.0001), encode))


def test_an_optimized_pipeline_is_compared_with_stock_and_stays_optimized(device, monkeypatch):
    pipe = tiny_pipeline().to(device)
    break_the_rewrite(monkeypatch)
    applied = optpipe.optimize(pipe, "dit_fast", strict=True)
    applied.warmup([1, 2], num_inference_steps=3)
    assert not compare(pipe, "dit_fast", draw)
    assert applied.report.tiers["transformer"] == "fused"
    draw(pipe)  # strict lets it capture again.
    applied.undo()
    assert profile_of(pipe) is None


def test_refusals(net):
    pipe = tiny_pipeline()
    optpipe.optimize(pipe, "auto")
    with pytest.raises(InputError, match="through another pipeline"):
        compare(pipe.transformer, "auto", draw)
    optpipe.optimize(pipe, {"rules": [{"quantize": {"format": "int8"}}]}, keep_originals=False)
    with pytest.raises(InputError, match="Load the model again"):
        compare(pipe, "auto", draw)
    with pytest.raises(InputError, match="ran no part"):
        compare(net, "auto", lambda net: torch.ones(3))
    with pytest.raises(InputError, match="needs a function"):
        compare(net, "auto", "a prompt")
    with pytest.raises(InputError, match="rounds must be"):
        optpipe.compare(net, "auto", embed, rounds=0)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}])
def test_generate(options):
    model = llamas.tiny().to("cuda" if torch.cuda.is_available() else "cpu")
    call = lambda model: llamas.generate(model, (5, 3), **options)  # noqa: E731
    result = compare(model, "llm_fast", call)
    assert result, result
    assert (
        ("KL" in measures(result)) == (not result.stats.fallbacks) == ("num_beams" not in options)
    )
    assert not compare(model, scaling(1.5, path="model.lm_head"), call)
    assert transformers.GenerationMixin._sample.__code__.co_name == "_sample"


def test_a_near_tie_is_not_damage_but_wrong_logits_are_with_the_same_tokens():
    model = llamas.tiny()
    call = lambda model: model.generate(**llamas.prompts([5]), max_new_tokens=6)  # noqa: E731
    first = int(call(model)[0, 5])
    head, twin = model.lm_head.weight.data, (first + 1) % model.config.vocab_size
    head[twin] = head[first] * (1 - 1e-5)

    def stream(model):
        seen = []
        streamer = SimpleNamespace(put=seen.append, end=lambda: None)
        model.generate(**llamas.prompts([5]), max_new_tokens=6, streamer=streamer)
        return seen

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scale, "rewrite", scaling_in_place(head[twin], 1 + 2e-5))
        results = [compare(model, scaling(1), each) for each in (call, stream)]
    for result in results:
        assert result and not result.identical and "tokens part" in result.notes[0]
    sharper = compare(model, scaling(1.5, path="model.lm_head"), call)
    assert measures(sharper)["differences"] == 0 and "KL divergence" in repr(sharper)
