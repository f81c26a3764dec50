"""A compiled graph, loaded from the files that the compiler wrote."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optpipe.errors import InputError
from optpipe.static import NotStatic, trees

PACKAGE, GRAPH, _DETAILS = "model.pt2", "graph.txt", "details.json"


@dataclass(frozen=True)
class Details:
    result: trees.Layout
    classes: list[str]
    """Those that `result` names."""
    guards: str | None
    """What the tracer and the compiler assumed of the varying sizes, as PyTorch writes it."""
    passes: dict[str, int]
    """The places that each graph pass changed."""

    def write(self, folder: Path) -> None:
        (folder / _DETAILS).write_text(json.dumps(asdict(self)))


class Library:
    def __init__(self, folder: Path, device: torch.device, classes: dict[str, type]) -> None:
        self.details = Details(**json.loads((folder / _DETAILS).read_bytes()))
        self._classes = {}
        for name in self.details.classes:
            if (kind := classes.get(name) or trees.find_class(name)) is None:
                raise LookupError(f"its result's class {name} is not defined")
            self._classes[name] = kind
        # aoti_load_package would import the compiler and probe the CPU with it, for seconds.
        # Calls take turns already, and a runner's own synchronization cannot be captured.
        single_threaded, runners = True, 1
        index = -1 if device.index is None else device.index
        self._loader = torch._C._aoti.AOTIModelPackageLoader(  # type: ignore[call-arg]
            str(folder / PACKAGE), "model", single_threaded, runners, index
        )

    def accepts(self, sizes: Sequence[int]) -> bool:
        if not self.details.guards:
            return True
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        return ShapeEnv().evaluate_guards_expression(self.details.guards, sizes)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        return self._loader.run(inputs)

    def __call__(self, inputs: list[Tensor]) -> Any:
        try:
            outputs = self.run(inputs)
        except RuntimeError as error:  # Its errors say little; the uncompiled pass's will say more.
            raise NotStatic("failed in its compiled graph") from error
        return trees.join(self.details.result, iter(outputs), self._classes)


def dump(files: Path, folder: Path, stem: str) -> None:
    """Write the graph as our passes left it, and the code that Inductor made of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{stem}.{GRAPH}").write_bytes((files / GRAPH).read_bytes())
        with zipfile.ZipFile(files / PACKAGE) as package:
            for name in package.namelist():
                if name.endswith((".wrapper.cpp", ".kernel.cpp")):
                    (folder / f"{stem}.{name.split('.')[-2]}.cpp").write_bytes(package.read(name))
    except OSError as error:
        raise InputError(
            f"Cannot write graphs into {folder}: {error.strerror}. Choose another folder."
        ) from None
