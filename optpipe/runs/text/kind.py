"""Text, as a kind of run."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from optpipe.errors import InputError
from optpipe.loading.sources import find
from optpipe.profile import Profile, Tolerance
from optpipe.runs import Progress, Stream
from optpipe.runs.inputs import fill
from optpipe.runs.kind import AnyCaller, Judgement, Kind, Load
from optpipe.runs.many.file import Row
from optpipe.runs.record import Record, Run
from optpipe.runs.request import DEFAULT_ROWS_BATCH, Request
from optpipe.runs.text.inputs import TextInputs, checked_tokens, encode, encode_prompts, new_tokens
from optpipe.runs.text.metrics import TIE_WIDTHS, compare
from optpipe.runs.text.outputs import ENDED, TextOutputs


class Text(Kind):
    name = "text"
    noun = "text"
    maker = "a language model"
    flags = ("max_new_tokens", "temperature", "raw", "prompt_tokens")
    longest_prompt = 100_000
    inputs_class = TextInputs
    random_warning = "Random weights: the text means nothing."

    def tolerance(self, stated: Tolerance, dtype: str) -> Tolerance:
        return stated.for_logits(dtype)

    def prepare(self, request: Request, source: str, load: Load, stream: Stream | None) -> Any:
        from optpipe.loading.language import load_config, load_tokenizer
        from optpipe.runs.text.calling import TextCaller, stop_tokens

        # The prompts are checked before the weights are fetched.
        config, tokenizer = load_config(find(source)), load_tokenizer(find(source))
        rows = encode_prompts(request, source, tokenizer, config.get_text_config())
        model, identity = load()
        inputs = TextInputs(
            model=identity,
            prompts=fill(request.prompts, len(rows)) or None,
            prompt_tokens=rows,
            batch=len(rows),
            max_new_tokens=new_tokens(request),
            temperature=request.temperature or 0.0,
            seed=request.seed,
            stop_tokens=stop_tokens(model),
        )
        return TextCaller(model, inputs, tokenizer, stream)

    def row_check(
        self, request: Request, profile: Profile
    ) -> tuple[tuple[str, ...], Callable[[Row], object]]:
        from optpipe.loading.language import load_config, load_tokenizer

        source, batch = find(request.source(profile)), request.batch or DEFAULT_ROWS_BATCH
        config, tokenizer = load_config(source).get_text_config(), load_tokenizer(source)

        def check(row: Row) -> None:
            self.check_length(row.prompt)
            checked_tokens(row.prompt or "", batch, request, tokenizer, config)

        return ("prompt", "seed"), check

    def row_inputs(self, caller: Any, request: Request, rows: list[Row]) -> TextInputs:
        prompts = [row.prompt or "" for row in rows]
        return replace(
            caller.inputs,
            batch=len(rows),
            prompts=prompts,
            prompt_tokens=[encode(prompt, request.raw, caller.tokenizer) for prompt in prompts],
            seed=rows[0].seed,
            seeds=[row.seed for row in rows],
        )

    def stock_caller(self, run: Run) -> AnyCaller:
        from optpipe.runs.text.replay import stock_caller

        return stock_caller(run)

    def compare_saved(self, baseline: Run, run: Run) -> Any:
        """Two runs that wrote the same tokens hold all that is needed."""
        if not np.array_equal(baseline.outputs.tokens, run.outputs.tokens):
            return None
        return compare(baseline.outputs, run.outputs, run.record.inputs.model.dtype)

    def row_files(self, record: Record, outputs: TextOutputs) -> Iterator[tuple[str, bytes]]:
        heading = f"[{self.random_warning}]\n" if record.inputs.model.random_weights else ""
        for text in record.texts or ():
            yield ".txt", f"{heading}{text}".encode(errors="replace")

    def check_record(self, record: Record) -> None:
        inputs: TextInputs = record.inputs
        lists: list[Any] = [inputs.prompt_tokens, *filter(None, (inputs.prompts, inputs.seeds))]
        lists += [] if record.rows else [record.texts or []]
        if any(len(rows) != inputs.batch for rows in lists) or not all(inputs.prompt_tokens):
            raise ValueError(f"its prompts and texts do not fit a batch of {inputs.batch}")
        if inputs.model.dtype not in TIE_WIDTHS:
            raise ValueError("its dtype is unknown")
        if record.tolerance.max_kl is None or record.tolerance.min_top1 is None:
            raise ValueError("its tolerance is incomplete")

    def read_outputs(self, arrays: dict[str, np.ndarray], inputs: TextInputs) -> TextOutputs:
        for name, dtype, rank in (("tokens", "int64", 2), ("logits", "float32", 3)):
            array = arrays.get(name, np.empty(0))
            if not array.size or (array.dtype, array.ndim, len(array)) != (
                dtype,
                rank,
                inputs.batch,
            ):
                raise ValueError(f"it has no {dtype} `{name}` with {inputs.batch} rows")
        tokens, logits = arrays["tokens"], arrays["logits"]
        if tokens[:, 0].min() < 0 or tokens.min() < ENDED or tokens.max() >= logits.shape[2]:
            raise ValueError("its `tokens` do not fit its `logits`")
        return TextOutputs(tokens, logits, greedy=not inputs.temperature)

    def agreement(
        self, stock: TextOutputs, side: TextOutputs, dtype: str
    ) -> tuple[Any, dict[str, Any]]:
        agreement = compare(stock, side, dtype)
        return agreement, {"kl": agreement.worst.kl, "top1": agreement.worst.top1}

    def judge(
        self, run: Run, other: Run | None, with_float32: bool, out: Path | None, progress: Progress
    ) -> Judgement:
        if out:
            raise InputError("--out is for a picture, and a diff of text has none. Leave it out.")
        if other and not with_float32 and (agreement := self.compare_saved(other, run)):
            return Judgement(
                agreement, baseline_texts=other.record.texts, notes=other.outputs.notes()
            )
        progress(f"Loading {run.record.inputs.model.source}")
        from optpipe.runs.text import replay

        return replay.judge(run, other, with_float32, progress)
