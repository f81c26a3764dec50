"""Text, as a kind of run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from optpipe.errors import InputError
from optpipe.loading.sources import find
from optpipe.profile import Tolerance
from optpipe.runs import Progress, Stream
from optpipe.runs.inputs import fill
from optpipe.runs.kind import Judgement, Kind, Load
from optpipe.runs.record import Record, Run
from optpipe.runs.request import Request
from optpipe.runs.text.inputs import TextInputs, encode_prompts, new_tokens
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

    def row_files(self, record: Record, outputs: TextOutputs) -> Iterator[tuple[str, bytes]]:
        heading = f"[{self.random_warning}]\n" if record.inputs.model.random_weights else ""
        for text in record.texts or ():
            yield ".txt", f"{heading}{text}".encode(errors="replace")

    def check_record(self, record: Record) -> None:
        inputs: TextInputs = record.inputs
        lists = inputs.prompt_tokens, record.texts or [], inputs.prompts or inputs.prompt_tokens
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
        # Two runs that wrote the same tokens hold all that is needed.
        if other and not with_float32 and np.array_equal(other.outputs.tokens, run.outputs.tokens):
            agreement = compare(other.outputs, run.outputs, run.record.inputs.model.dtype)
            return Judgement(
                agreement, baseline_texts=other.record.texts, notes=other.outputs.notes()
            )
        progress(f"Loading {run.record.inputs.model.source}")
        from optpipe.runs.text import replay

        return replay.judge(run, other, with_float32, progress)
