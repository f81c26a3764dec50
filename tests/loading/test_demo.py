"""The bundled model is small, and really draws what it is asked for."""

import torch

import optpipe
from optpipe.loading.sources import BUNDLED
from scripts.train_demo import COLOURS, NAMES, draw


def cropped(picture):
    """The shape alone, at one size: its place and size are random."""
    rows, columns = (picture.amax(0) > 0.5).nonzero().T
    box = picture[:, rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return torch.nn.functional.adaptive_avg_pool2d(box, 16).flatten()


def test_the_demo_is_at_most_six_megabytes():
    assert 0 < sum(path.stat().st_size for path in BUNDLED["demo"].rglob("*.*")) <= 6_000_000


def test_optimized_pictures_show_their_class():
    pipe = optpipe.load("demo", device="cpu")
    optpipe.optimize(pipe, "dit_fast")
    labels = [0, 5, 10, 15, 16]  # Each shape and each colour.
    assert pipe.get_label_ids([NAMES[label] for label in labels]) == labels
    pictures = pipe(
        labels, generator=torch.manual_seed(0), num_inference_steps=10, output_type="pt"
    )

    # Each picture's nearest neighbour among freshly drawn shapes must be of its class.
    drawn_labels = torch.arange(len(NAMES)).repeat(30)
    drawn = draw(drawn_labels, torch.tensor(list(COLOURS.values()))) / 2 + 0.5
    nearest = torch.cdist(
        *(torch.stack([*map(cropped, x)]) for x in (pictures.images, drawn))
    ).argmin(1)
    assert drawn_labels[nearest].tolist() == labels
