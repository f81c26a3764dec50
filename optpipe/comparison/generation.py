"""Recording the logits of each `generate` inside a call, and making it follow recorded tokens.

One near-tie changes all of a text that follows, so texts alone cannot tell rounding from damage.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from optpipe.runs.text.calling import Recorder
from optpipe.runs.text.outputs import ENDED, TextOutputs, steps_that_fit
from optpipe.runtime.journal import Journal


@contextmanager
def recording_generation(
    models: Collection[nn.Module], followed: Sequence[TextOutputs]
) -> Iterator[list[TextOutputs]]:
    """Greedy search and sampling are seen. Beam search has no one row of tokens to follow."""
    recorded: list[TextOutputs] = []
    loop = GenerationMixin._sample

    @functools.wraps(loop)
    def sample(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> Any:
        fixed = logits_processor, stopping_criteria, generation_config
        if model not in models:
            return loop(model, input_ids, *fixed, **arguments)
        start, vocabulary = (
            input_ids.shape[1],
            model.config.get_text_config(decoder=True).vocab_size,
        )
        recorder = Recorder(steps_that_fit(len(input_ids), vocabulary, by_row=True))
        leaders = [_Leader(outputs.tokens, start) for outputs in followed[len(recorded) :][:1]]
        processors = LogitsProcessorList([_Observer(recorder), *logits_processor])
        criteria = StoppingCriteriaList([*leaders, *stopping_criteria])
        if leaders and arguments.get("streamer") is not None:
            arguments["streamer"] = _LedStreamer(arguments["streamer"], leaders[0])
        result = loop(model, input_ids, processors, criteria, generation_config, **arguments)

        tokens = getattr(result, "sequences", result)[:, start:].cpu().numpy()
        stops = np.isin(tokens, generation_config.eos_token_id)
        takes_likeliest = not (generation_config.do_sample or logits_processor)
        tokens = np.where(stops.cumsum(axis=1) > stops, ENDED, tokens)
        recorded.append(recorder.outputs(tokens, 1 if takes_likeliest else None))
        return result

    with Journal() as journal:
        journal.set(GenerationMixin, "_sample", sample)
        yield recorded


class _Observer:
    """A logits processor that changes nothing."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._recorder(input_ids, scores)
        return scores


class _Leader:
    """A stopping criterion that replaces each new token, and so leaves the scores as they are."""

    def __init__(self, tokens: np.ndarray, start: int) -> None:
        self._tokens, self._start = torch.from_numpy(tokens), start

    def __call__(self, input_ids: Tensor, scores: Any, **options: Any) -> bool:
        input_ids[:, -1] = self.lead(input_ids.shape[1] - self._start - 1, input_ids[:, -1])
        return False

    def lead(self, step: int, own: Tensor) -> Tensor:
        if step >= self._tokens.shape[1] or len(self._tokens) != len(own):
            return own
        chosen = self._tokens[:, step].to(own.device)
        return chosen.where(chosen != ENDED, own)


class _LedStreamer:
    """The loop streams the token that it chose, and not the one that took its place."""

    def __init__(self, streamer: Any, leader: _Leader) -> None:
        self._streamer, self._leader, self._steps = streamer, leader, itertools.count()

    def put(self, tokens: Tensor) -> None:
        self._streamer.put(self._leader.lead(next(self._steps), tokens))

    def end(self) -> None:
        self._streamer.end()
