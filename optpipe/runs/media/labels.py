"""Turning `--label` values into class ids."""

import re
from typing import Any

from optpipe.errors import InputError, suggest
from optpipe.loading.options import Options
from optpipe.loading.sources import Kind, Source

DEMO_LABELS = (0, 5, 10, 15)
GOLDEN_RETRIEVER = 207


def class_names(pipe: Any) -> dict[str, int]:
    return dict(getattr(pipe, "labels", None) or {})


def without_weights(source: Source, options: Options) -> Any:
    """A pipeline that serves only to check labels."""
    from optpipe.loading import index, skeleton

    pipe = skeleton.load_skeleton(source, options)
    has_index = source.kind in (Kind.FOLDER, Kind.HUB)
    if has_index and isinstance(names := index.Index(source).stated.get("id2label"), dict):
        return type(pipe)(**pipe.components, id2label=names)
    return pipe


def table_rows(pipe: Any) -> int | None:
    """The rows of the label embedding. The last one stands for no label."""
    config = getattr(getattr(pipe, "transformer", None), "config", {})
    classes = config.get("num_embeds_ada_norm") or config.get("num_classes")
    return classes + 1 if classes else None


def default_labels(pipe: Any, model: str) -> list[int]:
    if model == "demo":
        return list(DEMO_LABELS)
    known = set(class_names(pipe).values()) or range((table_rows(pipe) or 1) - 1)
    return [GOLDEN_RETRIEVER if GOLDEN_RETRIEVER in known else 0]


def label_id(pipe: Any, text: str, subject: str = "--label") -> int:
    text = " ".join(text.split())
    if re.fullmatch(r"[+-]?[0-9]{1,18}", text):
        number, rows = int(text), table_rows(pipe)
        if number < 0 or (rows is not None and number >= rows):
            span = "start at 0" if rows is None else f"run from 0 to {rows - 1}"
            raise InputError(f"{subject} {number} is outside this model's labels, which {span}.")
        return number
    names = class_names(pipe)
    if not names:
        raise InputError(f"This model does not name its classes. Give a number, not '{text}'.")
    # ImageNet has both "Cardigan" and "cardigan", so the exact spelling comes first.
    found = names.get(text, {name.casefold(): names[name] for name in names}.get(text.casefold()))
    if found is None:
        raise InputError(f"This model has no label '{text}'. {suggest(text, names)}")
    return found


def label_names(pipe: Any, labels: list[int]) -> list[str | None]:
    by_id = {number: name for name, number in reversed(class_names(pipe).items())}
    return [by_id.get(label) for label in labels]
