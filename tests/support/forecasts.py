"""The oracle for step caching: stock runs every step, and a hook replaces what it returns."""

from itertools import count

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def count_passes(pipe, call):
    passes = []
    with pipe.transformer.register_forward_pre_hook(lambda *_: passes.append(1)):
        call(pipe, steps=2)
    return len(passes) // 2


def forecast_with_hooks(model, skipped, steps, passes=1, full_gain=1):
    """For one call, which makes `passes` passes a step."""
    counter, computed, guessed = count(), {}, {}

    def on_line(first, second, step):
        (a, ys), (b, zs) = first, second
        return [y + (z - y) * (step - a) / (b - a) for y, z in zip(ys, zs, strict=True)]

    def replace(module, args, result):
        step, branch = divmod(next(counter), passes)
        known, guesses = computed.setdefault(branch, []), guessed.setdefault(branch, {})
        if step in skipped:
            outputs = guesses[step] = on_line(*known[-2:], step)
        else:
            outputs = [leaf.clone() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            known.append((step, outputs))
            gain = max(1 - 1.5 * (len(guesses) + 1) / (steps - step), 0) * full_gain
            while guesses:
                earlier, guess = guesses.popitem()
                trios = zip(outputs, on_line(*known[-2:], earlier), guess, strict=True)
                outputs = [output + gain * (better - worse) for output, better, worse in trios]
        replacements = iter(outputs)
        return tree_map_only(torch.Tensor, lambda _: next(replacements), result)

    model.register_forward_hook(replace)
