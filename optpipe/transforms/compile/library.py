"""A compiled graph, loaded from the files that the compiler wrote."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optpipe.errors import InputError
from optpipe.transforms.compile import trees, wrapper
from optpipe.transforms.compile.agreement import results_agree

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
    rounding: float
    """How far its result may be from the eager model's, as a relative error."""
    flags: int
    """The last outputs, which say whether the graph's indices were in range."""
    takes_any_values: bool
    """Whether it may be launched before the model is known to be unchanged."""

    def write(self, folder: Path) -> None:
        (folder / _DETAILS).write_text(json.dumps(asdict(self)))


class Library:
    def __init__(self, folder: Path, device: torch.device, classes: dict[str, type]) -> None:
        self.details = Details(**json.loads((folder / _DETAILS).read_bytes()))
        self.accepts = lru_cache(4096)(self._accepts)
        """Whether the graph's guards hold for these sizes of its varying axes."""
        found = {}
        for name in self.details.classes:
            if (kind := classes.get(name) or trees.find_class(name)) is None:
                raise LookupError(f"its result's class {name} is not defined")
            found[name] = kind
        self._join = trees.joiner(self.details.result, found)
        is_python = (folder / wrapper.SOURCE).exists()
        self._loader = (wrapper.Wrapper if is_python else _load_package)(folder, device)

    def _accepts(self, sizes: tuple[int, ...]) -> bool:
        if not self.details.guards:
            return True
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        return ShapeEnv().evaluate_guards_expression(self.details.guards, sizes)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        return self._loader.run(inputs)

    def result(self, outputs: list[Tensor]) -> Any:
        """What the model would have returned, given what `run` did."""
        for flag in self._flags(outputs):
            # As in stock, it raises here on a CPU, and is a device-side assert on a GPU.
            torch._assert_async(flag, "an index is out of range")
        return self._join(iter(outputs))

    def agrees(self, inputs: list[Tensor], expected: Any, starts: Sequence[Tensor] = ()) -> bool:
        """Whether its result is `expected`, but for rounding in the way there from `starts`."""
        try:
            outputs = self.run(inputs)
        except Exception:  # Triton's errors, and the wrapper's assertions, are no RuntimeError.
            return False
        return all(self._flags(outputs)) and results_agree(
            self.result(outputs), expected, self.details.rounding, starts
        )

    def _flags(self, outputs: list[Tensor]) -> list[Tensor]:
        return outputs[len(outputs) - self.details.flags :]


def _load_package(folder: Path, device: torch.device) -> Any:
    """aoti_load_package would import the compiler and probe the CPU with it, for seconds."""
    # Calls take turns already, and a runner's own synchronization cannot be captured.
    single_threaded, runners = True, 1
    index = -1 if device.index is None else device.index
    return torch._C._aoti.AOTIModelPackageLoader(
        str(folder / PACKAGE), "model", single_threaded, runners, index
    )


def dump(files: Path, folder: Path, stem: str) -> None:
    """Write the graph as our passes left it, and the code that Inductor made of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{stem}.{GRAPH}").write_bytes((files / GRAPH).read_bytes())
        if (source := files / wrapper.SOURCE).exists():
            (folder / f"{stem}.{source.name}").write_bytes(source.read_bytes())
            return
        with zipfile.ZipFile(files / PACKAGE) as package:
            for name in package.namelist():
                if name.endswith((".wrapper.cpp", ".kernel.cpp")):
                    (folder / f"{stem}.{name.split('.')[-2]}.cpp").write_bytes(package.read(name))
    except OSError as error:
        raise InputError(
            f"Cannot write graphs into {folder}: {error.strerror}. Choose another folder."
        ) from None
