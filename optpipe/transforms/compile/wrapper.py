"""A graph as the Python that Inductor writes round its kernels.

It builds in a fraction of AOTInductor's time, and needs no C++ compiler on a GPU. Each kernel is
launched from Python, which costs nothing while the GPU has work queued.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.export import ExportedProgram

SOURCE, _CONSTANTS = "wrapper.py", "constants.safetensors"
_INPUT = "input."
_ALIGNMENT = 16
# A hit in Inductor's own caches would hide the guards that compiling adds. Ours check the sizes.
_OPTIONS = {"fx_graph_cache": False, "fx_graph_remote_cache": False, "size_asserts": False}


def compile_wrapper(program: ExportedProgram, options: dict[str, Any], folder: Path) -> None:
    from torch._functorch import config as autograd_config
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    built: list[Any] = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        built.append(compile_fx_inner(*args, **kwargs))
        return built[-1]

    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    with (
        tracing(TracingContext(detect_fake_mode(inputs))),
        autograd_config.patch(enable_autograd_cache=False),
    ):
        compile_fx(program.graph_module, inputs, keep, options | _OPTIONS)
    (graph,) = built
    lifted = (spec.target for spec in program.graph_signature.input_specs if spec.target)
    constants = {f"{_INPUT}{n:04}": program.constants[name] for n, name in enumerate(lifted)}
    constants |= graph.constants
    (folder / SOURCE).write_text(graph.source_code, encoding="utf-8")
    copies = {name: t.to("cpu", copy=True).contiguous() for name, t in constants.items()}
    devices = {name: tensor.device.type for name, tensor in constants.items()}
    save_file(copies, folder / _CONSTANTS, devices or None)


class Wrapper:
    def __init__(self, folder: Path, device: torch.device) -> None:
        from torch._inductor.codecache import PyCodeCache

        with safe_open(folder / _CONSTANTS, "pt") as file:
            constants = {
                name: file.get_tensor(name).to("cpu" if kind == "cpu" else device, copy=True)
                for name, kind in sorted((file.metadata() or {}).items())
            }
        self._lifted = [constants.pop(name) for name in list(constants) if name.startswith(_INPUT)]
        source = (folder / SOURCE).read_text(encoding="utf-8")
        self._call = PyCodeCache.load_by_key_path(*PyCodeCache.write(source), attrs=constants).call

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        aligned = [t.clone() if t.data_ptr() % _ALIGNMENT else t for t in inputs]
        with torch.no_grad():
            return list(self._call(self._lifted + aligned))
