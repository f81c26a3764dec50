"""Calling `generate` repeatably, and keeping what it makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    CompileConfig,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from optpipe.measure.rounds import sample
from optpipe.measure.timing import now
from optpipe.runs import Stream
from optpipe.runs.text import speed
from optpipe.runs.text.inputs import TextInputs
from optpipe.runs.text.outputs import (
    ENDED,
    SKETCH_TOKENS,
    Sketch,
    TextOutputs,
    choices_for,
    find_cut_short,
    steps_that_fit,
)
from optpipe.runs.text.sampling import TOP_K, ignored_settings
from optpipe.runtime.compat import generation_defaults

_PAD = 0  # It is masked or cut off wherever it appears, so any token serves.


def stop_tokens(model: Any) -> list[int]:
    stated = model.generation_config.eos_token_id
    return [stated] if isinstance(stated, int) else list(stated or ())


def _stated_settings(config: Any) -> dict[str, Any]:
    """Those that differ from what `generate` does unasked."""
    defaults = generation_defaults()
    stated = config.to_diff_dict().items()
    return {name: value for name, value in stated if value not in (None, [], defaults.get(name))}


class TextCaller:
    """Makes the same call of a model's `generate`, any number of times."""

    in_step = False

    def __init__(
        self, model: Any, inputs: TextInputs, tokenizer: Any, stream: Stream | None = None
    ) -> None:
        self.pipe = model
        self.device: torch.device = model.device
        self.tokenizer = tokenizer
        self._stream = stream
        self._stated = _stated_settings(model.generation_config)
        model.generation_config = GenerationConfig()  # Only the inputs decide: no hidden penalty.
        self.use(inputs)

    def use(self, inputs: TextInputs) -> None:
        self.inputs = inputs
        self._width = max(map(len, inputs.prompt_tokens))
        rows = [[ENDED] * (self._width - len(row)) + row for row in inputs.prompt_tokens]
        padded = torch.tensor(rows, device=self.device)
        self._sampling = dict(inputs.arguments or {})
        penalty = self._sampling.pop("repetition_penalty", None)
        # A penalty counts padding too, so each row is then padded with a token that it has.
        pads = [[row[0] if penalty else _PAD] for row in inputs.prompt_tokens]
        self._arguments: dict[str, Any] = {
            "input_ids": padded.where(padded != ENDED, padded.new_tensor(pads)),
            "attention_mask": (padded != ENDED).long(),
            "pad_token_id": _PAD,
            **({"repetition_penalty": float(penalty)} if penalty else {}),
        }
        self._timed_tokens = np.empty(0)

    def time(self) -> float:
        """The seconds of a bare call. It does not stop early, so all sides do the same work."""
        self._timed_tokens, seconds = self._generate(self.inputs.max_new_tokens)
        return seconds

    def record(self) -> tuple[TextOutputs, float]:
        """The outputs of a call, and its seconds."""
        inputs, recorder = self.inputs, Recorder(self._kept_steps())
        tokens, seconds = self._generate(
            inputs.max_new_tokens,
            eos_token_id=inputs.stop_tokens or None,
            logits_processor=LogitsProcessorList([recorder]),
            streamer=self._stream and _FirstRow(self, self._stream),
        )
        self._stream = None  # Only the first call is the user's own.
        outputs = recorder.outputs(self._ended(tokens), choices_for(inputs))
        return replace(outputs, cut_short=find_cut_short(outputs.tokens, inputs)), seconds

    def follow(self, tokens: np.ndarray) -> TextOutputs:
        """The logits of a call that is made to choose `tokens`, and so decodes as any other."""
        chosen = torch.tensor(np.where(tokens == ENDED, _PAD, tokens))
        recorder = Recorder(self._kept_steps(), chosen)
        processors = LogitsProcessorList([recorder])
        self._generate(tokens.shape[1], greedy=True, logits_processor=processors)
        return recorder.outputs(tokens, choices=None)

    def outputs_to_judge(self, optimized: TextOutputs | None) -> TextOutputs:
        """Every side is fed the tokens of the optimized side's last timed call."""
        if optimized:
            return self.follow(optimized.tokens)
        outputs = self.follow(self._ended(self._timed_tokens))
        return replace(outputs, choices=choices_for(self.inputs))

    def figures(self, median: float, repeats: int) -> dict[str, Any]:
        first_token = float(np.median(sample(lambda: self._generate(1)[1], repeats)))
        return speed.figures(self.pipe, self.inputs, median, first_token)

    @contextmanager
    def compiled(self) -> Iterator[None]:
        """With a static cache transformers compiles the decoding step; off CUDA, only if asked."""
        config = CompileConfig(mode="reduce-overhead" if self.device.type == "cuda" else "default")
        config._compile_all_devices = True
        plain = self._arguments
        self._arguments = plain | {"cache_implementation": "static", "compile_config": config}
        try:
            yield
        finally:
            self._arguments = plain
            torch.compiler.reset()

    def texts(self, outputs: TextOutputs) -> list[str]:
        return [self.decode(outputs.row(row).tolist()) for row in range(self.inputs.batch)]

    def decode(self, tokens: list[int]) -> str:
        stops = (place for place, token in enumerate(tokens) if token in self.inputs.stop_tokens)
        return self.tokenizer.decode(
            tokens[: next(stops, None)],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )

    def notes(self, outputs: TextOutputs) -> Iterator[str]:
        inputs, config = self.inputs, self.pipe.config.get_text_config()
        yield from ignored_settings(self._stated, inputs.temperature, inputs.arguments or {})
        context = getattr(config, "max_position_embeddings", None) or 0
        read = (len(row) + len(outputs.row(n)) - 1 for n, row in enumerate(inputs.prompt_tokens))
        if 0 < context < max(read):
            yield f"A text outgrew the model's context of {context:,} tokens, and may lose sense."

    def _kept_steps(self) -> int:
        vocabulary = self.pipe.config.get_text_config().vocab_size
        return steps_that_fit(self.inputs.batch, vocabulary, by_row=bool(self.inputs.seeds))

    def _ended(self, tokens: np.ndarray) -> np.ndarray:
        stops = np.isin(tokens, self.inputs.stop_tokens)
        ended = stops.cumsum(axis=1) > stops
        return np.where(ended, ENDED, tokens)[:, ~ended.all(axis=0)]

    def _generate(
        self, steps: int, greedy: bool = False, **options: Any
    ) -> tuple[np.ndarray, float]:
        """The new tokens, and the seconds until they reached the host."""
        temperature, seeds = 0 if greedy else self.inputs.temperature, self.inputs.seeds
        if temperature and seeds:
            processors = options.setdefault("logits_processor", LogitsProcessorList())
            processors.append(
                _RowSampler(_warpers(temperature, **self._sampling), seeds, self.device)
            )
        elif temperature:
            options |= {"do_sample": True, "temperature": temperature, **self._sampling}
        torch.manual_seed(self.inputs.seed)
        start = now(self.device)
        sequences = self.pipe.generate(**self._arguments, max_new_tokens=steps, **options).cpu()
        return sequences[:, self._width :].numpy(), now(self.device) - start


class Recorder(LogitsProcessor):
    """Keeps each step's logits, and can force its token. `output_logits` has no size limit.

    `generate` calls it after any repetition penalty, and before the temperature.
    """

    def __init__(self, kept_steps: int, forced: Tensor | None = None) -> None:
        self._kept_steps = kept_steps
        self._forced = forced
        self._steps: list[Tensor] = []
        self._sketches: list[tuple[Tensor, ...]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        step = len(self._steps) + len(self._sketches)
        if step < self._kept_steps:
            self._steps.append(scores.to("cpu", torch.float32, copy=True))
        else:
            self._sketches.append(_sketch(scores.float()))
        if self._forced is None or step >= self._forced.shape[1]:
            return scores.nan_to_num(posinf=0)  # Sampling would raise; the run warns instead.
        return _forcing(self._forced[:, step, None].to(scores.device), scores)

    def outputs(self, tokens: np.ndarray, choices: int | None) -> TextOutputs:
        kept, ended = len(self._steps), tokens == ENDED
        logits = torch.stack(self._steps[: tokens.shape[1]], dim=1).numpy()
        logits[ended[:, :kept]] = 0
        sketches = self._sketches[: ended[:, kept:].shape[1]]
        later = [torch.stack(part, dim=1).cpu().numpy() for part in zip(*sketches, strict=True)]
        for array in later:
            array[ended[:, kept:]] = 0
        return TextOutputs(tokens, logits, choices, Sketch(*later) if later else None)


def _sketch(scores: Tensor) -> tuple[Tensor, ...]:
    logits, tokens = scores.topk(min(SKETCH_TOKENS, scores.shape[1] - 1))
    rest = scores.scatter(1, tokens, -torch.inf).logsumexp(dim=1)
    return tokens.int(), logits, rest, scores.abs().amax(dim=1)


def _warpers(temperature: float, top_k: int = TOP_K, top_p: float = 1, min_p: float = 0) -> Any:
    """In the order that `generate` has them."""
    warpers = LogitsProcessorList([TemperatureLogitsWarper(float(temperature))])
    warpers += [TopKLogitsWarper(top_k)] if top_k else []
    warpers += [TopPLogitsWarper(top_p)] if top_p < 1 else []
    warpers += [MinPLogitsWarper(min_p)] if min_p else []
    return warpers


class _RowSampler(LogitsProcessor):
    """Samples each row as `generate` would sample it alone, from a generator of its own."""

    def __init__(self, warpers: Any, seeds: list[int], device: torch.device) -> None:
        self._warpers = warpers
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        chances = self._warpers(input_ids, scores).softmax(dim=-1)
        rows = zip(chances.split(1), self._generators, strict=True)
        tokens = [torch.multinomial(row, 1, generator=generator) for row, generator in rows]
        return _forcing(torch.cat(tokens), scores)


def _forcing(tokens: Tensor, scores: Tensor) -> Tensor:
    """Scores from which greedy search takes `tokens`."""
    return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0)


class _FirstRow:
    """A streamer for `generate` that passes on the first row's text as it grows."""

    def __init__(self, caller: TextCaller, stream: Stream) -> None:
        self._decode = caller.decode
        self._stream = stream
        self._tokens: list[int] = []
        self._shown = 0
        self._past_prompt = False

    def put(self, tokens: Tensor) -> None:
        if self._past_prompt:
            self._tokens += tokens[0].reshape(-1).tolist()
            # A character may be split between tokens.
            self._show(self._decode(self._tokens).rstrip("\N{REPLACEMENT CHARACTER}"))
        self._past_prompt = True

    def end(self) -> None:
        self._show(self._decode(self._tokens))
        self._stream("\n")

    def _show(self, text: str) -> None:
        if len(text) > self._shown:
            self._stream(text[self._shown :])
            self._shown = len(text)
