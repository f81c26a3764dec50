"""Asking transformers to load only this rank's part of a language model."""

import inspect
from typing import Any

import torch
from torch import distributed
from transformers.distributed import DistributedConfig

from optpipe.errors import ProfileError
from optpipe.loading.options import Options
from optpipe.runtime import ranks
from optpipe.transforms.parallel.tensor_parallel import WHOLE, check_can_split

_BY_VOCABULARY = ("lm_head", "embed_tokens")


def sharding_for(empty: Any, options: Options) -> dict[str, Any]:
    """Further arguments of `from_pretrained`; none if the model is to be whole."""
    count = ranks.world_size()
    if options.parallel is None or count == 1:
        return {}
    try:
        check_can_split(empty, count)
    except ProfileError:
        if options.parallel.optional:
            return {}  # The rule's report will say why.
        raise
    plan = dict(empty.tp_plan)
    if empty.config.get_text_config().vocab_size % count:
        plan |= {path: WHOLE for path in plan if path.endswith(_BY_VOCABULARY)}
    ranks.join(options.device)
    return {
        "distributed_config": DistributedConfig(tp_size=count, tp_plan=plan),
        "device_mesh": distributed.init_device_mesh(options.device.type, (count,)),
    }


def split_empty(empty: Any, sharding: dict[str, Any]) -> Any:
    """As `from_pretrained` does before it reads weights. Later releases make their own mesh."""
    taken = inspect.signature(empty.prepare_distribute_model).parameters
    arguments = {name: value for name, value in sharding.items() if name in taken}
    config, _, mesh = empty.prepare_distribute_model(**arguments)
    return empty.maybe_distribute_model(empty, config, mesh)


def own_part(whole: torch.Tensor, parameter: Any) -> torch.Tensor:
    """`whole`, split as `parameter` is. Nothing is sent between ranks."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    if not isinstance(parameter, DTensor):
        return whole
    layout = parameter.device_mesh, parameter.placements
    return distribute_tensor(whole, *layout, src_data_rank=None)
