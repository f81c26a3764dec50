"""Training a small network for a given time. On a GPU a step is one CUDA graph."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Budget:
    """A share of the time that is left until a `time.monotonic()` deadline, and the most steps."""

    deadline: float
    share: float
    steps: int
    use_graph: bool


class Muon:
    """Momentum with orthogonalized updates, which learns in fewer steps than Adam.

    torch's own takes no convolutions, and launches its kernels once for each weight.
    """

    def __init__(self, weights: list[Tensor], rate: Tensor) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        self._groups = [(same, torch.zeros_like(torch.stack(same))) for same in by_shape.values()]
        self._rate = rate

    @torch.no_grad()
    def step(self) -> None:
        for weights, momentum in self._groups:
            gradient = torch.stack([weight.grad for weight in weights])  # type: ignore[misc]
            momentum.lerp_(gradient, 0.1)
            update = _orthogonalized(gradient.lerp(momentum, 0.9).flatten(2))
            update *= 0.2 * max(update.shape[1:]) ** 0.5  # The size of Adam's updates.
            update = self._rate * (update.view_as(momentum) + 0.03 * torch.stack(weights))
            torch._foreach_sub_(weights, update.unbind())


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz iterations bring every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalized(matrices.mT).mT.contiguous()
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x


def fit(model: nn.Module, loss_of_batch: Callable[[], Tensor], peak: float, budget: Budget) -> None:
    """Muon for the matrices inside blocks and Adam for the rest, at a rate that decays to 0."""
    device = next(model.parameters()).device
    on_gpu = device.type == "cuda"
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        is_matrix = "block" in name and name.endswith("weight") and parameter.ndim > 1
        (matrices if is_matrix else others).append(parameter)
    rate, total_loss = torch.zeros((), device=device), torch.zeros((), device=device)
    muon = Muon(matrices, rate)
    adam = torch.optim.AdamW(
        others, rate, (0.9, 0.99), weight_decay=0, fused=on_gpu, capturable=on_gpu
    )

    def train_once() -> None:
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            loss = loss_of_batch()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        muon.step()
        adam.step()
        total_loss.add_(loss.detach())

    advance = _captured(train_once) if on_gpu and budget.use_graph else train_once
    total_loss.zero_()
    start, step, reported_step, tenths, share = time.monotonic(), 0, 0, 0, 0.0
    seconds = max(budget.share * (budget.deadline - start), 1e-3)
    while share < 1:
        step += 1
        rate.fill_(peak * min(step / 40, 1) * min((1 - share) / 0.7, 1))
        advance()
        if on_gpu and step % 8 == 0:
            torch.cuda.synchronize()  # Or the clock would run ahead of the queued steps.
        elapsed = time.monotonic() - start
        share = max(step / budget.steps, elapsed / seconds)
        if int(share * 10) > tenths:
            loss = total_loss.item() / (step - reported_step)
            print(f"{type(model).__name__} {elapsed:.0f} s, step {step}: {loss:.5f}", flush=True)
            total_loss.zero_()
            reported_step, tenths = step, int(share * 10)
    model.eval().requires_grad_(False)


def _captured(train_once: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            train_once()
    with torch.cuda.graph(graph, stream=stream):
        train_once()
    return graph.replay
