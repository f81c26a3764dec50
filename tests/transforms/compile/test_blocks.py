"""`compile: {blocks: true}`, against the same models run as written."""

import copy
from contextlib import suppress

import pytest
import torch
import transformers
from torch import nn

import optpipe
from optpipe.transforms.blocks import find_repeats
from optpipe.transforms.compile import compiler, indices
from optpipe.transforms.compile.library import Library
from tests.support import fake_graphs
from tests.support.calls import assert_agrees, denoise, generate
from tests.support.models import randomize, tiny_pipeline
from tests.support.static_models import Net, refuse_builds

BLOCKS = {"compile": {"blocks": True}}
SHAPES = {"batch": [1, 8], "sequence": [1, 32]}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def gpt2(layers, seed=0, **options):
    config = transformers.GPT2Config(
        n_embd=16,
        n_head=2,
        n_layer=layers,
        vocab_size=50,
        bos_token_id=0,
        eos_token_id=0,
        **options,
    )
    return randomize(transformers.GPT2LMHeadModel(config), seed)


def text(batch, length, device="cpu"):
    mask = torch.ones(batch, length, dtype=torch.long, device=device)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(50, mask.shape, device=device), "attention_mask": mask}


def assert_same_output(actual, expected):
    assert (type(actual), list(actual)) == (type(expected), list(expected))
    assert_agrees(actual.logits, expected.logits)
    caches = actual.past_key_values.layers, expected.past_key_values.layers
    for ours, theirs in zip(*caches, strict=True):
        assert_agrees(ours.keys, theirs.keys)
        assert_agrees(ours.values, theirs.values)


def test_twelve_blocks_cost_one_build_inside_one_cuda_graph(device, monkeypatch, tmp_path):
    fake_graphs.see_libraries(monkeypatch)
    options = {"compile": {"blocks": True, "dump_graph": str(tmp_path)}}
    profile = {"extends": "static", "rules": [options, {"delete_passes": ["fold_constants"]}]}
    for seed in (0, 1):  # The second is a fine-tune.
        model, stock = gpt2(12, seed).to(device), gpt2(12, seed).to(device)
        applied = optpipe.optimize(model, profile, strict=True)
        calls = [text(*shape, device) for shape in [(2, 5), (3, 9), (2, 5)]]
        for output, call in zip([model(**call) for call in calls], calls, strict=True):
            assert_same_output(output, stock(**call))
        stats = applied.stats
        assert (stats.cache_misses, stats.cache_hits, stats.captures) == (1 - seed, seed, 2)
        assert device == "cuda" or stats.compiles == 1 - seed  # A GPU counts Triton's too.
    note = applied.report["compile"].note
    assert "model repeats 12 of GPT2Block" in note
    assert "remove_redundant_casts" in note and "fold_constants" not in note
    assert len(list(tmp_path.glob("model.transformer.h.*.graph.txt"))) == 1

    applied.undo()
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(model(**calls[0]).logits, stock(**calls[0]).logits)


def test_blocks_that_scale_by_their_index_do_not_share(traced_only):
    model, call = gpt2(2, scale_attn_by_inverse_layer_idx=True), text(2, 5)
    expected = model(**call)
    applied = optpipe.optimize(model, {"rules": [{"compile": {"blocks": True, "max_builds": 1}}]})
    assert_same_output(model(**call), expected)
    assert (applied.stats.compiles, applied.stats.fallbacks) == (2, 0)


def test_a_filled_cache_and_collected_outputs_are_right(traced_only):
    model, call = gpt2(2, attn_implementation="eager"), text(2, 5)
    stock = copy.deepcopy(model)
    applied = optpipe.optimize(model, {"rules": [BLOCKS], "shapes": SHAPES})
    for name, fallbacks in [("hidden_states", 0), ("attentions", 2), ("hidden_states", 2)]:
        actual, expected = (each(**call, **{f"output_{name}": True}) for each in (model, stock))
        torch.testing.assert_close(actual[name], expected[name])
        assert applied.stats.fallbacks == fallbacks
    following = call["input_ids"][:, :1]
    assert_same_output(
        model(following, past_key_values=actual.past_key_values),
        stock(following, past_key_values=expected.past_key_values),
    )
    assert "holds earlier tokens" in str(applied.stats.reasons)


class Block(nn.Module):
    def __init__(self, index, habit):
        super().__init__()
        self.linear, self.index, self.habit = nn.Linear(4, 4), index, habit

    def forward(self, x, memory):
        if self.habit == "branches":
            x = -x if self.index % 2 else x
        if self.habit == "remembers":
            memory.append(x)
        return self.linear(x + sum(memory)).tanh()


class Stack(nn.Module):
    def __init__(self, habit=None, indices=(0, 1, 2)):
        super().__init__()
        self.blocks = nn.ModuleList(Block(index, habit) for index in indices)
        randomize(self)

    def forward(self, x):
        memory = []
        for block in self.blocks:
            x = block(x if x.sum() > 0 else -x, memory)  # No tracer could follow this.
        return x


def test_a_users_blocks_share_until_one_is_changed(traced_only):
    model, stock, x = Stack(), Stack(), torch.randn(2, 4)
    applied = optpipe.optimize(model, {"rules": [BLOCKS]}, strict=True)
    assert_agrees(model(x), stock(x))
    assert applied.stats.compiles == 1
    for each in (model, stock):
        each.blocks[1].habit = "branches"
        each.blocks[2].linear.weight.neg_()
    assert_agrees(model(x), stock(x))
    assert applied.stats.compiles == 2


def test_a_used_index_gets_a_graph_for_each_value_and_a_warm_start(traced_only, monkeypatch):
    x, profile = torch.randn(2, 4), {"rules": [BLOCKS, "cache_static_model"]}
    for compiles, hits in [(2, 0), (0, 2)]:
        model = Stack("branches", (0, 1, 0, 1))
        expected = model(x)
        applied = optpipe.optimize(model, profile, strict=True)
        assert_agrees(model(x), expected)
        assert (applied.stats.compiles, applied.stats.cache_hits) == (compiles, hits)
        monkeypatch.setattr(compiler, "build", None)


class TypedBlock(Block):
    def forward(self, x, memory):
        return self.linear(x.roll(self.index, 1) if type(self.index) is int else x)


def test_an_index_is_not_hidden_from_code_that_may_ask_for_its_type(traced_only):
    model, x = Stack(), torch.randn(2, 4)
    model.blocks = nn.ModuleList(TypedBlock(index, None) for index in (1, 2))
    expected = model(x)
    optpipe.optimize(model, {"rules": [BLOCKS]}, strict=True)
    assert_agrees(model(x), expected)


def test_a_block_that_changes_its_argument_runs_as_written():
    model, x = Stack("remembers"), torch.randn(2, 4)
    expected = model(x)
    applied = optpipe.optimize(model, {"rules": [BLOCKS]})
    assert torch.equal(model(x), expected)
    assert "changes a list or a dict" in str(applied.stats.reasons)


def test_custom_code_around_the_blocks_is_not_captured(device, traced_only):
    model, x = Stack().to(device), torch.randn(2, 4, device=device)
    expected = model(x)
    applied = optpipe.optimize(model, {"rules": [BLOCKS, "cuda_graph"]})
    assert_agrees(model(x), expected)
    assert applied.stats.reasons == {"model runs the custom Stack outside its blocks": 1}
    assert (applied.stats.compiles, applied.stats.captures) == (1, 0)


def test_a_fused_forward_runs_its_blocks_through_their_graph(device, traced_only, monkeypatch):
    fake_graphs.see_libraries(monkeypatch)
    pipe = tiny_pipeline(num_layers=4).to(device)
    expected = generate(pipe), denoise(pipe.transformer)
    options = {"compile": {"blocks": True, "components": ["transformer"]}}
    applied = optpipe.optimize(pipe, {"extends": "dit_static", "rules": [options]}, strict=True)
    runs, run = [], Library.run
    monkeypatch.setattr(Library, "run", lambda *args: runs.append(args[0]) or run(*args))
    assert_agrees(generate(pipe), expected[0])
    assert "whole loop" in applied.report["cuda_graph"].note
    assert [runs[:4].count(library) for library in dict.fromkeys(runs)] == [1, 3]
    assert_agrees(denoise(pipe.transformer), expected[1])
    assert applied.stats.cache_misses == 2  # The first block has no earlier branch to add.
    assert device == "cuda" or applied.stats.compiles == 2


def test_a_component_without_blocks_is_compiled_whole_and_says_so(monkeypatch):
    refuse_builds(monkeypatch)
    applied = optpipe.optimize(net := Net(), {"rules": [BLOCKS]})
    net(torch.ones(2, 3, dtype=torch.long))
    assert applied.report["compile"].note == "model is compiled whole, as it repeats no block"
    assert applied.stats.reasons == {"model would be built": 1}
    applied = optpipe.optimize(tiny_pipeline(), {"extends": "dit_static", "rules": [BLOCKS]})
    assert "vae.decoder is compiled whole, as its fused" in applied.report["compile"].note


def test_the_outermost_repeats_are_found_across_lists():
    stages = [Stack(indices=[0]), Stack(indices=[0, 1]), Stack(indices=[0, 1])]
    model = nn.Sequential(*stages, Block(5, None), nn.Linear(4, 4), nn.Linear(4, 4))
    outer, inner = find_repeats(model, "model")
    assert (outer.path, outer.blocks) == ("model.*", [(1, stages[1]), (2, stages[2])])
    assert {block for _, block in inner.blocks} == {stages[0].blocks[0], model[3]}
    assert inner.differing_integers() == {("", "index")}


@pytest.mark.parametrize(
    "use",
    [
        lambda index: index == 0,
        lambda index: 1 / index,
        lambda index: [1, 2][index],
        lambda index: {}.get(index),
        lambda index: f"{index}",
        lambda index: isinstance(index, int),
        lambda index: torch.ones(1) * index,
        bool,
    ],
)
def test_any_use_of_a_hidden_index_is_noticed_even_if_the_error_is_caught(use):
    block = Block(1, None)
    with pytest.raises(indices.UsesIndex), indices.hidden([(block, "index")]), suppress(Exception):
        use(block.index)
    assert block.index == 1
