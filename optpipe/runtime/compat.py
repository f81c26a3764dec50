"""Private names of the libraries, gathered so that a new release is mended here.

Most are aliases, which cost a call nothing. What patches the compiler is in
`transforms/compile/workarounds.py`, and a kernel names its own private operators.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode as get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

DisableAutocast = torch._C._DisableAutocast
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]

OUTPUT_CAPTURING = "transformers.utils.output_capturing"
"""The module of the hooks by which transformers collects hidden states and attentions."""


def version_of(tensor: Tensor) -> int:
    """Counts in-place changes, except in inference mode, where tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_tracing() -> bool:
    """Whether this thread is; `torch.compiler.is_compiling` answers for all of them."""
    return torch._C._len_torch_dispatch_stack() > 0 and (
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def is_compiled_by_user(module: torch.nn.Module) -> bool:
    """As `torch.compile`'s wrapper, or by `module.compile()`. A recorder is not that."""
    is_wrapper = "_orig_mod" in module._modules
    return is_wrapper or hasattr(module._compiled_call_impl, "_torchdynamo_orig_callable")


def attention_backend() -> str | None:
    """The one that diffusers uses where a processor names none."""
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return dispatch._AttentionBackendRegistry._active_backend.value if dispatch else None


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def has_default_gate(experts: Any) -> bool:
    """Whether they compute act_fn(gate) · up, from the two halves of their first matmul."""
    return getattr(experts._apply_gate, "__name__", None) == "_default_apply_gate"


def is_output_capturing(hook: object) -> bool:
    return getattr(hook, "__module__", None) == OUTPUT_CAPTURING


def outputs_being_captured() -> set[str]:
    """What the running call has asked those hooks for."""
    return set(sys.modules[OUTPUT_CAPTURING]._active_collector.get() or ())


def generation_defaults() -> dict[str, Any]:
    """What `generate` does where neither the model nor the caller says."""
    from transformers import GenerationConfig

    return GenerationConfig._get_default_generation_params()


def rewind_scheduler(scheduler: Any) -> None:
    scheduler._begin_index = scheduler._step_index = None
