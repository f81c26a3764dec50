"""`optpipe.compare` finds damage in any kind of value, and lets rounding pass."""

from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from tests.support.comparing import compare, embed, measures, scaling


@dataclass
class Box:
    value: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: x.numpy(),
        lambda x: x.tolist(),
        lambda x: x.bfloat16(),
        lambda x: (x * 5000).short(),
        lambda x: (x * 100).long(),
        lambda x: torch.complex(x, x),
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: torch.nested.nested_tensor([x[:2], x[-1:]], layout=torch.jagged),
        lambda x: [2**70 + int(x[-1, 0] * 1000), 1],
        lambda x: [2**63 + int(x[-1, 0].abs() * 100), -1],
        lambda x: f"{x[-1, 0]:.2f}",
        lambda x: [{"score": float(x[-1, 0]), "label": None}],
        lambda x: (16000, Box({"audio": x})),
        lambda x: (row for row in x),
        lambda x: SimpleNamespace(rows=deque(x), views={0: x}.values()),
        lambda x: x.masked_fill(x < 0, -torch.inf),
        lambda x: Image.fromarray((x.sigmoid() * 255).byte().numpy()),
    ],
)
def test_a_fault_in_the_last_row_is_found_in_any_container(net, wrap):
    same = compare(net, scaling(1), lambda net: wrap(embed(net)))
    assert same.passed and same.identical
    wrong = compare(net, scaling(1.5), lambda net: wrap(embed(net)))
    assert wrong.repeatable and not (wrong or wrong.identical)


@pytest.mark.parametrize("fill", [torch.finfo().min, -1e9, -1e4, -100, 1e9])
def test_a_masks_values_hide_nothing(net, fill):
    mask = torch.arange(32) > 20
    for wrap in (
        lambda x: x.masked_fill(mask, fill),
        lambda x: x + mask * fill,
        lambda x: x.masked_fill(mask, fill).index_fill(1, torch.tensor(0), -1e30),
    ):
        call = lambda net: wrap(embed(net).tanh())  # noqa: B023, E731
        assert compare(net, scaling(1.0001), call)
        assert not compare(net, scaling(1.01), call)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: Image.fromarray((x > 0).byte().numpy()),
        lambda x: (x > 0).byte().expand(3, -1, -1),
        lambda x: Image.fromarray(x.view(32, 16, 4).argmax(-1).byte().numpy()),
        lambda x: (x.argmax(-1) + 30_000).short(),
    ],
)
def test_masks_and_ids_are_not_taken_for_pictures_and_sound(net, wrap):
    net.bfloat16()
    call = lambda net: wrap(net(torch.randn(1, 64, 8).bfloat16())[0])  # noqa: E731
    assert compare(net, scaling(1), call)
    assert not compare(net, scaling(-1), call)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("level", "contrast"), [(2, 2), (10, 10), (128, 2)])
def test_a_dark_or_flat_picture_may_round_otherwise(net, channels, level, contrast):
    def call(net):
        shades = net(torch.randn(1, 64, 8).bfloat16())[0].float().tanh()
        return (level + contrast * shades).byte()[..., None].expand(-1, -1, channels)

    result = compare(net.bfloat16(), scaling(1.05), call)
    assert result and not result.identical


def test_a_grey_picture_needs_no_channel_axis(net):
    def call(net):
        return (255 * embed(net).sigmoid()).byte().numpy()

    as_array = compare(net, scaling(1.01), call)
    as_image = compare(net, scaling(1.01), lambda net: Image.fromarray(call(net)))
    assert as_array and not as_array.identical and as_array.errors == as_image.errors


def test_one_wrong_position_is_not_lost_in_a_long_row(net):
    net.bfloat16()
    call = lambda net: net(torch.randn(2048, 8).bfloat16())[None]  # noqa: E731
    assert compare(net, scaling(1.3), call)
    for by in 0, -1:
        result = compare(net, scaling(by), call)
        assert measures(result)["relative error"] < 0.15 and "one position" in repr(result)
    lossy = {"tolerance": {"max_relative_error": 0.05}}
    assert compare(net, scaling(0.15) | lossy, call)
    assert "one position" in repr(compare(net, scaling(-1) | lossy, call))


@pytest.mark.parametrize("shape", [(64, 5), (2, 32, 5), (1, 64, 32)])
def test_wrong_scores_are_not_lost_beside_large_boxes(net, shape):
    def detect(net):
        boxes = 1920 * torch.rand(64, 4)
        scores = net(torch.randn(shape[-1] - 4, 64, 8))[..., 0].T.sigmoid()
        return torch.cat([boxes, scores], 1).reshape(shape)

    assert compare(net, scaling(1.001), detect)
    result = compare(net, scaling(-1), detect)
    assert measures(result)["relative error"] < 0.001 and "one column" in repr(result)


def test_a_column_of_mere_rounding_passes(net):
    def call(net):
        x = embed(net)
        return torch.cat([x, (x - x.mean(1, keepdim=True)).mean(1, keepdim=True)], 1)

    assert compare(net, scaling(1.0001), call)
