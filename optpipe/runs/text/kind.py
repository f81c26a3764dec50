"""Text, as a kind of run."""

import random
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from optpipe.errors import InputError, first_line
from optpipe.loading.sources import find
from optpipe.profile import Profile, Tolerance
from optpipe.runs import Progress, Stream
from optpipe.runs.batch.file import Row
from optpipe.runs.kind import OUTPUTS_FILE, AnyCaller, Judgement, Kind, Load, Read, RowCheck, Stock
from optpipe.runs.media.inputs import fill
from optpipe.runs.record import FORMAT_VERSION, GENERATE_ARGUMENTS_VERSION, Record, Run
from optpipe.runs.request import DEFAULT_ROWS_BATCH, Request
from optpipe.runs.second import other_prompts, with_other_seeds
from optpipe.runs.text.inputs import TextInputs, checked_tokens, encode, encode_prompts, new_tokens
from optpipe.runs.text.metrics import TIE_WIDTHS, compare
from optpipe.runs.text.outputs import ENDED, Sketch, TextOutputs, choices_for, find_cut_short
from optpipe.runs.text.sampling import generate_arguments, is_valid


class Text(Kind):
    name = "text"
    noun = "text"
    suffix = ".txt"
    maker = "a language model"
    flags = ("max_new_tokens", "temperature", "raw", "prompt_tokens")
    longest_prompt = 100_000
    inputs_class = TextInputs
    measures = ("kl", "top1")
    random_warning = "Random weights: the text means nothing."

    def format_version_for(self, inputs: TextInputs) -> int:
        return GENERATE_ARGUMENTS_VERSION if inputs.arguments else FORMAT_VERSION

    def tolerance(self, stated: Tolerance, dtype: str) -> Tolerance:
        return stated.for_logits(dtype)

    def prepare(self, request: Request, source: str, load: Load, stream: Stream | None) -> Any:
        from optpipe.loading.language import load_config, load_tokenizer
        from optpipe.runs.text.calling import TextCaller, stop_tokens

        # The inputs are checked before the weights are fetched.
        arguments = generate_arguments(request)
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
            arguments=arguments,
        )
        return TextCaller(model, inputs, tokenizer, stream)

    def row_check(self, request: Request, profile: Profile) -> RowCheck:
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

    def second_inputs(self, caller: Any, request: Request) -> TextInputs:
        """Each prompt keeps its length. Its end is what a chat template needs most."""
        inputs = with_other_seeds(caller.inputs)
        vocabulary = caller.pipe.config.get_text_config().vocab_size
        if not inputs.prompts:
            draw = random.Random(inputs.seed)
            rows = [draw.choices(range(vocabulary), k=len(row)) for row in inputs.prompt_tokens]
            return replace(inputs, prompt_tokens=rows)
        prompts, rows = fill(other_prompts(inputs.prompts), inputs.batch), []
        for prompt, seen in zip(prompts, inputs.prompt_tokens, strict=True):
            tokens = [token % vocabulary for token in encode(prompt, request.raw, caller.tokenizer)]
            rows.append(fill(tokens[::-1], len(seen))[::-1])
        return replace(inputs, prompts=prompts, prompt_tokens=rows)

    def baseline_for(self, stock: Any, run: Run, recorded: TextOutputs) -> TextOutputs:
        if np.array_equal(recorded.tokens, run.outputs.tokens):
            return recorded
        return replace(recorded, following=stock.follow(run.outputs.tokens))

    def saved_baselines(self, other: Run, progress: Progress) -> Callable[[Run, Run], TextOutputs]:
        follower = None

        def baseline_for(baseline: Run, run: Run) -> TextOutputs:
            nonlocal follower
            if np.array_equal(baseline.outputs.tokens, run.outputs.tokens):
                return baseline.outputs  # The two hold all that is needed.
            from optpipe.runs.text.replay import Follower

            follower = follower or Follower(other, run, progress)
            return replace(baseline.outputs, following=follower.follow(baseline.outputs, run))

        return baseline_for

    def row_files(self, record: Record, outputs: TextOutputs) -> Iterator[bytes]:
        heading = f"[{self.random_warning}]\n" if record.inputs.model.random_weights else ""
        for text in record.texts or ():
            yield f"{heading}{text}".encode(errors="replace")

    def is_whole(self, content: bytes, record: Record, row: int) -> bool:
        return bool(content) or not (record.texts and record.texts[row])

    def check_record(self, record: Record) -> None:
        inputs: TextInputs = record.inputs
        lists: list[Any] = [inputs.prompt_tokens, *filter(None, (inputs.prompts, inputs.seeds))]
        lists += [] if record.rows else [record.texts or []]
        if any(len(rows) != inputs.batch for rows in lists) or not all(inputs.prompt_tokens):
            raise ValueError(f"its prompts and texts do not fit a batch of {inputs.batch}")
        if not all(is_valid(*argument) for argument in (inputs.arguments or {}).items()):
            raise ValueError("its arguments are not those that --arg takes")
        if inputs.model.dtype not in TIE_WIDTHS:
            raise ValueError("its dtype is unknown")
        if record.tolerance.max_kl is None or record.tolerance.min_top1 is None:
            raise ValueError("its tolerance is incomplete")

    def read_outputs(self, read: Read, inputs: TextInputs) -> TextOutputs:
        arrays = read(OUTPUTS_FILE) or {}
        for name, dtype, rank in (("tokens", "int64", 2), ("logits", "float32", 3)):
            array = arrays.get(name, np.empty(0))
            is_whole = array.size and len(array) == inputs.batch
            if not is_whole or (array.dtype, array.ndim) != (dtype, rank):
                raise ValueError(f"it has no {dtype} `{name}` with {inputs.batch} rows")
        tokens, logits = arrays["tokens"], arrays["logits"]
        if tokens[:, 0].min() < 0 or tokens.min() < ENDED or tokens.max() >= logits.shape[2]:
            raise ValueError("its `tokens` do not fit its `logits`")
        later = _read_sketch(arrays, (len(tokens), tokens.shape[1] - logits.shape[1]))
        return TextOutputs(
            tokens, logits, choices_for(inputs), later, find_cut_short(tokens, inputs)
        )

    def agreement(self, stock: TextOutputs, side: TextOutputs, dtype: str) -> Any:
        return compare(stock, side, dtype)

    def judge(self, run: Run, other: Run | None, stock: Stock, with_float32: bool) -> Judgement:
        inputs, device, progress = run.record.inputs, None, stock.progress
        if other:
            baseline, texts = self.saved_baselines(other, progress)(other, run), other.record.texts
        else:
            device = str(stock.caller(inputs).device)
            progress("Generating the stock baseline")
            baseline = stock.baseline_for(run)
            texts = stock.caller(inputs).texts(baseline)
        agreement = compare(baseline, run.outputs, inputs.model.dtype)
        judgement = Judgement(agreement, device, baseline_texts=texts)
        if with_float32:
            import torch

            from optpipe.runs.text.replay import reference

            stock.release()
            progress("Feeding stock in float32 the run's tokens")
            try:
                judgement.reference = reference(run, baseline)
            except (InputError, torch.OutOfMemoryError) as error:  # The verdict does not need it.
                judgement.notes.append(f"There is no float32 reference: {first_line(error)}")
        return judgement


def _read_sketch(arrays: dict[str, np.ndarray], shape: tuple[int, int]) -> Sketch | None:
    names = [field.name for field in fields(Sketch)]
    if not any(name in arrays for name in names):
        return None
    sketch = Sketch(*(arrays.get(name, np.empty(0)) for name in names))
    tops = (*shape, sketch.top_tokens.shape[-1] or 1)
    if [array.shape for array in vars(sketch).values()] != [tops, tops, shape, shape]:
        raise ValueError("its later steps do not fit its `tokens`")
    return sketch
