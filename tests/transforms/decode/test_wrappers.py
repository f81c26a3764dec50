"""Models that also take images, against stock."""

import pytest
import torch
import transformers

import optpipe
from optpipe.families.decoder.fused import DecoderBlocks
from optpipe.families.sites import decoding_blocks
from optpipe.transforms.decode.wrappers import WRAPPERS
from tests.support import fake_graphs
from tests.support.llamas import SIZES, assert_same_text, generate, prompts
from tests.support.models import randomize

IMAGE = SIZES["vocab_size"]
"""A token that no prompt of `prompts` has."""
_TEXT = SIZES | {"vocab_size": IMAGE + 1, "head_dim": 16}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_QWEN = {"rope_parameters": _ROPE | {"partial_rotary_factor": 1.0}}
_HYBRID = _QWEN | {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_TEXT_BY_NAME = {
    "Gemma3": _SLIDING | {"vocab_size": IMAGE},  # It has no embedding for an image's token.
    "Qwen3VL": _QWEN,
    "Qwen3VLMoe": _QWEN | _EXPERTS,
    "Qwen3_5": _HYBRID,
    "Qwen3_5Moe": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16},
}
QUICK = "Gemma3", "Qwen3_5"
each_wrapper = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.sweep) for x in WRAPPERS]
)


@pytest.fixture(name="build")
def wrappers_with_quick_graphs(device, monkeypatch):
    if device == "cpu":
        fake_graphs.attend_by_places(monkeypatch)
        fake_graphs.refuse_host_reads(monkeypatch)

    def build(name):
        """An image is four tokens."""
        vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
        if name.startswith("Qwen"):
            vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
            vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
            own = {"image_token_id": IMAGE}
        else:
            vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
            own = {"image_token_index": IMAGE, "mm_tokens_per_image": 4}
        parts = {"text_config": _TEXT | _TEXT_BY_NAME[name], "vision_config": vision}
        config = getattr(transformers, f"{name}Config")(**parts, **own)
        model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
        model.generation_config.suppress_tokens = [IMAGE]
        return model.to(device)

    return build


def as_processed(model, tokens, has_image):
    """What the model's processor adds to the tokens."""
    types = (tokens == IMAGE).long()
    pixels = torch.randn(384, generator=torch.Generator().manual_seed(0))
    if model.config.model_type.startswith("qwen"):
        always = {"mm_token_type_ids": types}
        image = {"pixel_values": pixels.view(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    else:
        always = {"token_type_ids": types}
        image = {"pixel_values": pixels[:192].view(1, 3, 8, 8)}
    given = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)} | always
    return {name: x.to(model.device) for name, x in (given | (image if has_image else {})).items()}


def chat(model):
    """A text, and then an image and a second turn about it."""
    text = prompts((5,))["input_ids"]
    yield generate(model, new=5, **as_processed(model, text, False))
    tokens = torch.cat([text[:, :2], torch.full((1, 4), IMAGE), text[:, 2:]], 1)
    yield (first := generate(model, new=5, **as_processed(model, tokens, True)))
    both = as_processed(model, torch.cat([first.sequences.cpu(), text], 1), False)
    yield generate(model, new=5, past_key_values=first.past_key_values, **both)


@each_wrapper
def test_texts_and_images_share_the_graphs_of_a_warm_up(build, name):
    stock, model = build(name), build(name)
    expected = *chat(stock), generate(stock, (7, 2, 3), 6)
    applied = optpipe.optimize(model, "llm_fast", strict=True)
    for lengths in (5,), (7, 2, 3):
        applied.warmup(**prompts(lengths, model.device))
    for actual, text in zip((*chat(model), generate(model, (7, 2, 3), 6)), expected, strict=True):
        assert_same_text(actual, text)
    assert applied.stats.captures == (2 if "_5" in name else 4)  # A hybrid's prefill is no graph.
    assert isinstance(decoding_blocks(model), DecoderBlocks) == (name == "Gemma3")


def test_an_images_token_may_come_with_no_image(build):
    model = build("Gemma3")
    tokens = torch.tensor([[5, IMAGE, 6, 7, 8]], device=model.device)
    expected = generate(model, input_ids=tokens)
    optpipe.optimize(model, "llm_fast", strict=True)
    assert_same_text(generate(model, input_ids=tokens), expected)


def test_steps_that_go_on_from_an_images_positions_fall_back(build):
    model = build("Qwen3VL")
    given = as_processed(model, torch.tensor([[5, *[IMAGE] * 4]]), True)
    expected, applied = generate(model, **given), optpipe.optimize(model, "llm_fast")
    assert_same_text(generate(model, **given), expected)
    assert list(applied.stats.reasons) == ["the model does not take one position for each token"]
