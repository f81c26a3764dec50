"""A matmul, five broadcast adds, a permutation and relu, against torch.compile max-autotune."""

from collections.abc import Callable
from functools import cache, partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

import optpipe
from optpipe.transforms.cuda_graphs import cuda

from .plan import Check, Job, Options, Side, Subject, Suite, describe, groups_of, our_name
from .timing import device_seconds, gpu_lock, relative_error, seconds, top_kernels, warm_up

ORDERS = tuple(map("".join, permutations("0123")))
INPUT_SETS = 4  # Each is 59 MB, and an H100's L2 is 50 MB.
MAX_ERROR = 2e-3  # A few roundings to float16.
Function = Callable[..., Tensor]


def graph(order: str) -> Function:
    dims = tuple(map(int, order))

    def permuted_matmul(
        a: Tensor, b: Tensor, bmn: Tensor, bm1: Tensor, b1n: Tensor, m1: Tensor, n1: Tensor
    ) -> Tensor:
        total = a @ b + bmn + bm1 + b1n + m1 + n1
        batch, m, n = total.shape
        permuted = total.reshape(batch, m, n // 64, 64).permute(dims)
        return permuted.reshape(batch * n // 64, m, 64).relu()

    return permuted_matmul


def suite(options: Options) -> Suite:
    jobs = []
    for orders in groups_of(4, options.orders):
        sides = [Side(order, "peer", partial(_peer, options, order)) for order in orders]
        jobs.append(Job(f"orders {orders[0]}.. peer", 30 + 15 * len(orders), sides))
    for without in options.variants:
        name = our_name(without)
        for orders in groups_of(3, options.orders):
            sides = [Side(order, name, partial(_ours, options, order, without)) for order in orders]
            jobs.append(Job(f"orders {orders[0]}.. {name}", 30 + 25 * len(orders), sides))
    title = (
        f"A matmul's epilogue in each order, (B, M, N, K) = {_sizes(options)}; peer: max-autotune"
        "\ndevice: replayed in a CUDA graph; loop: wall clock, called back to back"
    )
    return Suite(title, "peer", jobs)


def _sizes(options: Options) -> tuple[int, int, int, int]:
    return (2, 32, 128, 16) if options.tiny else (16, 512, 1536, 512)


@cache
def _input_sets(options: Options) -> list[list[Tensor]]:
    b, m, n, k = _sizes(options)
    draw = partial(torch.randn, device=options.device, dtype=getattr(torch, options.dtype))
    shapes = (b, k, n), (b, m, n), (b, m, 1), (b, 1, n), (m, 1), (1, n)
    torch.manual_seed(0)
    with gpu_lock():  # The product is as large as each addend, so that losing any one shows.
        return [[draw(b, m, k) * k**-0.5, *map(draw, shapes)] for _ in range(INPUT_SETS)]


def _peer(options: Options, order: str) -> Subject:
    torch._dynamo.config.recompile_limit = 2 * len(ORDERS)  # The orders share a code object.
    compiled: Any = partial(torch.compile, graph(order), fullgraph=True, dynamic=False)
    as_called = compiled(mode="max-autotune")
    return _subject(options, order, as_called, compiled(mode="max-autotune-no-cudagraphs"))


def _ours(options: Options, order: str, without: tuple[str, ...]) -> Subject:
    function = optpipe.inference(graph(order), delete_passes=without, cuda_graph=True)
    return _subject(options, order, function, function, function.applied)


def _subject(
    options: Options,
    order: str,
    as_called: Function,
    capturable: Function,
    applied: Callable[[], optpipe.Applied | None] = lambda: None,
) -> Subject:
    sets = _input_sets(options)

    def loop() -> None:
        for inputs in sets:
            as_called(*inputs)

    def every_output() -> list[Tensor]:  # Kept together, so that the outputs rotate too.
        return [capturable(*inputs) for inputs in sets]

    capturable(*sets[0])
    warm_up(lambda: as_called(*sets[0]))
    timers = {"loop": lambda: [seconds(loop, calls=10) / len(sets)]}
    if options.device == "cuda":
        with gpu_lock():
            replay, outputs = cuda.record(every_output, sets[0][0].device, cuda.new_pool())
        timers["device"] = lambda: [device_seconds(replay, replays=10) / len(sets)]
    else:
        outputs = every_output()
        replay = partial(_refill, outputs, every_output)

    def check() -> Check:
        for output in outputs:
            output.fill_(torch.nan)
        replay()
        errors = []
        for inputs, output in zip(sets, outputs, strict=True):
            expected = graph(order)(*(tensor.float() for tensor in inputs))
            errors.append(relative_error(output, expected))
            errors.append(relative_error(as_called(*inputs), expected))
        passed = all(error <= MAX_ERROR for error in errors)
        if ours := applied():
            return Check(max(errors), passed and not ours.stats.fallbacks, describe(ours))
        return Check(max(errors), passed)

    return Subject(timers, check, partial(top_kernels, replay, len(sets)))


def _refill(outputs: list[Tensor], every_output: Callable[[], list[Tensor]]) -> None:
    """What replaying a graph would do, for a device that has none."""
    outputs[:] = every_output()
