"""The compile rule and the decorator, against the same code run as written."""

import copy
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sympy
import torch
import transformers
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from torch import nn

import optpipe
from optpipe.errors import InputError, ProfileError
from optpipe.profile import load_profile
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.target import Target
from optpipe.transforms.compile.axes import find_axes, ranges_for
from optpipe.transforms.compile.store import Store
from tests.support.calls import assert_agrees
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.models import randomize, tiny_pipeline
from tests.support.static_models import Net, refuse_builds


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}


def pixels(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 16, 16)}


def pixels_of_any_size(batch, length):
    return {"pixel_values": torch.randn(batch**3, 3, 27 + length, 40 - 2 * length)}


_LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ARCHITECTURES = {
    "GPT2LMHeadModel": (text, {**_LAYERS, "vocab_size": 50}),
    "BertForMaskedLM": (text, {**_LAYERS, "vocab_size": 50, "intermediate_size": 8}),
    "ResNetForImageClassification": (
        pixels_of_any_size,
        {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
    ),
    "ViTForImageClassification": (
        pixels,
        {**_LAYERS, "intermediate_size": 8, "image_size": 16, "patch_size": 8},
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sweep
def test_a_transformers_model_and_its_fine_tune_share_one_build(
    name, tmp_path, request, monkeypatch
):
    if name.startswith("ViT") and not torch.cuda.is_available():
        request.getfixturevalue("traced_only")  # BERT's and ResNet's builds have its layers.
    if name.startswith("ResNet"):  # Inductor would spend most of the test on its pooling's indices.
        monkeypatch.setattr(sympy, "simplify", sympy.expand)
    (inputs, sizes), kind = ARCHITECTURES[name], getattr(transformers, name)
    profile = {"extends": "static", "shapes": {"size": [16, 64]}}
    for seed in (0, 1):
        made = randomize(kind(kind.config_class(**sizes)), seed)
        for buffer in filter(torch.is_floating_point, made.buffers()):
            buffer.uniform_(0.5, 1.5)
        made.save_pretrained(tmp_path / str(seed))
        model = kind.from_pretrained(tmp_path / str(seed))
        applied = optpipe.optimize(model, profile, strict=True)
        for call in (inputs(1, 5), inputs(3, 9), inputs(1, 1)):
            actual, expected = model(**call), made(**call)
            assert (type(actual), list(actual)) == (type(expected), list(expected))
            assert_agrees(actual.logits, expected.logits)
        assert (applied.stats.compiles, applied.stats.cache_hits) == (1 - seed, seed)
    (entry,) = Store().entries()  # Otherwise each call would wait for the check of the model.
    assert json.loads((entry.folder / "details.json").read_text())["takes_any_values"]
    if name == "GPT2LMHeadModel":
        following = torch.tensor([[7]])
        logits = [
            made(following, past_key_values=o.past_key_values).logits for o in (actual, expected)
        ]
        assert_agrees(*logits)


def test_run_says_miss_then_hit_and_dumps_the_graph(cli, tmp_path):
    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        mid_block_type=None,
    )
    DDPMPipeline(randomize(unet), DDPMScheduler()).save_pretrained(tmp_path / "ddpm")
    for file in list(tmp_path.glob("ddpm/*/*")):  # Flat, as google/ddpm-cifar10-32 is.
        file.rename(tmp_path / "ddpm" / file.name)
    for name in ("unet", "scheduler"):
        (tmp_path / "ddpm" / name).rmdir()
    for outcome in ("miss", "hit"):
        flags = "--profile", "static", "--out", outcome, "--dump-graph", f"{outcome}-graphs"
        assert f"cache: {outcome}" in cli.run("--model", tmp_path / "ddpm", *flags).out
        record = json.loads(Path(outcome, "run.json").read_text())
        assert (record["cache"], record["stats"]["fallbacks"]) == (outcome, 0)
        assert "conv" in next(Path(f"{outcome}-graphs").glob("unet-*.graph.txt")).read_text()
        assert list(Path(f"{outcome}-graphs").glob("*.cpp"))
    cli("diff", "hit")
    assert "needs the compile rule" in cli.run("--dump-graph", "graphs", status=2).err


def test_code_that_branches_on_a_size_gets_the_right_branch(caplog, traced_only):
    @optpipe.inference(shapes={"batch": [1, 8]}, strict=True)
    def branching(x):
        return x + 1 if x.shape[0] == 1 or x.shape[0] > 4 else x * 2

    for batch, compiles in [(3, 1), (4, 1), (1, 2), (6, 3), (8, 3), (2, 3)]:
        x = torch.randn(batch, 2)
        torch.testing.assert_close(branching(x), branching.__wrapped__(x))
        assert branching.applied().stats.compiles == compiles
    assert caplog.text.count("several graphs") == 1


def test_a_function_sees_its_module_and_tensor_change_and_obeys_the_toggle(monkeypatch):
    layer, offset, x = nn.Linear(3, 3), torch.randn(3), torch.randn(2, 3)

    @optpipe.inference(cache_static_model=True, delete_passes=["fold_constants"], strict=True)
    def shifted(x, *, sign=-1):
        return layer(x) + sign * offset * torch.tensor(2.0)

    monkeypatch.setenv("INFERENCE_OPTIMIZE", "0")
    assert torch.equal(shifted(x), layer(x) - offset * 2)
    assert shifted.applied() is None
    monkeypatch.delenv("INFERENCE_OPTIMIZE")
    torch.testing.assert_close(shifted(x), layer(x) - offset * 2)
    layer, offset = nn.Linear(3, 3), torch.randn(3)
    torch.testing.assert_close(shifted(x), layer(x) - offset * 2)
    assert shifted.applied().stats.compiles == 1
    assert "fold_constants" not in shifted.applied().report["compile"].note


class Decorated(nn.Linear):
    @optpipe.inference(cache_static_model=True, strict=True)
    def forward(self, x):
        return super().forward(x).relu()


def test_a_method_uses_each_instances_weights():
    first, x = Decorated(3, 8), torch.randn(2, 3)
    torch.testing.assert_close(first(x), (x @ first.weight.T + first.bias).relu())
    second = copy.deepcopy(first)
    second.reset_parameters()
    torch.testing.assert_close(second(x), (x @ second.weight.T + second.bias).relu())
    assert Decorated.forward.applied(first).stats.compiles == 1
    assert Decorated.forward.applied(second).stats.cache_hits == 1
    assert list(first.state_dict()) == ["weight", "bias"]


OUTSIDE = torch.ones(3)


class Awkward(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.calls = habit, 0
        self.state = SimpleNamespace(step=0)

    def forward(self, x):
        if self.habit == "changes its own attributes":
            self.calls += 1
            return x * self.calls
        if self.habit == "changes a global, a config or another object":
            self.state.step += 1
            return x * self.state.step
        if self.habit == "from Python or NumPy":
            return x + random.random() + np.random.rand()
        if self.habit == "cannot be traced":
            return x + 1 if x.sum() > 0 else x - 1
        if self.habit == "draws random numbers":
            return nn.functional.dropout(x)
        if self.habit == "changes an argument":
            return x.add_(1) * 2
        if self.habit == "reads a tensor":
            return x + OUTSIDE
        return {x.shape[0]}


@pytest.mark.parametrize(
    "habit",
    [
        "changes its own attributes",
        "changes a global, a config or another object",
        "from Python or NumPy",
        "cannot be traced",
        "draws random numbers",
        "changes an argument",
        "reads a tensor",
        "returns a set",
    ],
)
def test_what_a_graph_cannot_do_runs_as_written(habit):
    model, stock = Awkward(habit), Awkward(habit)
    applied = optpipe.optimize(model, "static")
    for sign in (1, -1):
        outcomes = []
        for each in (model, stock):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(0)
            x = sign * torch.ones(4, 3)
            outcomes.append(repr((each(x), x, each.calls)))
        assert outcomes[0] == outcomes[1]
    assert (applied.stats.compiles, applied.stats.fallbacks) == (0, 2)
    assert habit in next(iter(applied.stats.reasons))


def test_a_callers_mistake_raises_stocks_error_and_uses_no_build(monkeypatch):
    applied = optpipe.optimize(
        model := nn.Linear(3, 3), {"rules": [{"compile": {"max_builds": 1}}]}
    )
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.ones(2, 4))
    refuse_builds(monkeypatch)
    model(torch.ones(2, 3))
    assert applied.stats.reasons == {"model would be built": 1}


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(optpipe.OptpipeError, match=r"needs a C\+\+ compiler"):
        optpipe.optimize(Net(), {"rules": ["compile"]})
    optpipe.optimize(model := nn.Linear(3, 3), "static")
    with pytest.raises(optpipe.OptpipeError, match="no-such-compiler"):
        model(torch.ones(2, 3))


def test_components_are_chosen_by_path(monkeypatch):
    refuse_builds(monkeypatch)
    pipe = tiny_pipeline()
    applied = optpipe.optimize(pipe, {"rules": [{"compile": {"components": ["vae.encoder"]}}]})
    assert applied.report["compile"].sites == ("vae.encoder",)
    for path, advice in [("transfomer", "mean 'transformer'"), ("vae", "vae.decoder")]:
        with pytest.raises(ProfileError, match=advice):
            optpipe.optimize(pipe, {"rules": [{"compile": {"components": [path]}}]})


def test_shapes_are_in_the_pipelines_terms():
    profile = load_profile({"extends": "dit_static", "shapes": {"size": [16, 64]}})
    assert load_profile(profile.to_dict()).shapes == profile.shapes
    pipe = tiny_pipeline()
    target = Target(pipe, {}, Monitor(False), profile.shapes)
    ranges = ranges_for("transformer", target)
    assert ranges == {"batch": (1, 32), "height": (8, 32), "width": (8, 32)}
    assert ranges_for("vae.decoder", target)["batch"] == (1, 16)
    axes = find_axes([torch.ones(2, 4, 8, 12), torch.ones(2), torch.ones(1)], ranges)
    assert axes.shapes == (("batch", 4, "height", "width"), ("batch",), (1,))


@pytest.mark.parametrize(
    "shapes", [{"batch": [8, 1]}, {"batch": [0, 2]}, {"size": [3]}, {"bach": 1}]
)
def test_bad_shapes_are_refused(shapes):
    with pytest.raises(ProfileError, match=r"\[least, most\]|mean 'batch'"):
        load_profile({"shapes": shapes})


def test_bad_decorations_are_refused_at_once():
    with pytest.raises(ProfileError, match="fold_constants"):
        optpipe.inference(delete_passes=["fold_constant"])
    with pytest.raises(InputError, match="not a Net"):
        optpipe.inference(Net())
