"""What a kind of run supplies to the code that all runs share."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from optpipe.errors import InputError
from optpipe.profile import Profile, Tolerance
from optpipe.runs import Progress, Stream
from optpipe.runs.batch.file import Row
from optpipe.runs.media.inputs import Model
from optpipe.runs.media.picture import Pair
from optpipe.runs.record import FORMAT_VERSION, Record, Run
from optpipe.runs.request import DEFAULT_ROWS_BATCH, Request

OUTPUTS_FILE = "outputs.safetensors"
Load = Callable[[], tuple[Any, Model]]
"""Loads the stock pipeline or model, and says what it is."""
Read = Callable[[str], dict[str, np.ndarray] | None]
"""Gives the arrays of one of a run's files, or None if it is not there."""
RowCheck = tuple[tuple[str, ...], Callable[[Row], object]]
"""The columns that a model takes, the one that it needs first, and what refuses an unfit row."""


class AnyCaller(Protocol):
    """Makes the same call of a pipeline or a model, any number of times."""

    pipe: Any
    device: Any
    inputs: Any
    in_step: bool
    """Whether other ranks make each call too, so that all must decide alike."""

    def use(self, inputs: Any) -> None:
        """Make another call of the same model from now on."""

    def record(self) -> tuple[Any, float]:
        """The outputs of a call, and its seconds."""

    def time(self) -> float: ...

    def outputs_to_judge(self, optimized: Any) -> Any:
        """After the timed calls. The optimized side goes first, and is given None."""

    def figures(self, median: float, repeats: int) -> dict[str, Any]:
        """What a benchmark reports besides the time of a call."""

    def compiled(self) -> AbstractContextManager[None]:
        """Makes the calls as `--against compile` does."""

    def texts(self, outputs: Any) -> list[str] | None: ...

    def notes(self, outputs: Any) -> Iterable[str]: ...


@dataclass(frozen=True)
class Reference:
    """How far each side is from stock in float32, on its worst row."""

    baseline: Any
    optimized: Any
    ratio: float | None
    """The optimized side's error over the baseline's."""


@dataclass
class Judgement:
    agreement: Any
    """It has `rows`, `worst`, `identical`, `joined()`, and a tolerance's `failures` and `notes`."""
    device: str | None = None
    """Where the model ran again, if it did."""
    reference: Reference | None = None
    pairs: list[Pair] = field(default_factory=list)
    """The worst rows, to be drawn."""
    baseline_texts: list[str] | None = None
    notes: list[str] = field(default_factory=list)


class Kind(ABC):
    name: str
    """As run.json has it."""
    noun: str
    """What one row is called."""
    suffix: str
    """Of a row's file."""
    maker: str
    flags: tuple[str, ...]
    """The fields of a request that only this kind takes."""
    longest_prompt: int
    inputs_class: type
    measures: tuple[str, ...]
    """Those of the worst row that a benchmark reports."""
    random_warning: str
    rows_batch = DEFAULT_ROWS_BATCH

    def format_version_for(self, inputs: Any) -> int:
        """The oldest in which run.json can hold it."""
        return FORMAT_VERSION

    def saved_as(self, request: Request, source: str) -> "Kind":
        """The kind that its run will have. What could not be saved is refused before it loads."""
        return self

    def check_length(self, *texts: str | None) -> None:
        if any(len(text or "") > self.longest_prompt for text in texts):
            raise InputError(
                f"A prompt or a label may have at most {self.longest_prompt:,} characters."
            )

    @abstractmethod
    def tolerance(self, stated: Tolerance, dtype: str) -> Tolerance:
        """With the defaults filled in."""

    @abstractmethod
    def prepare(
        self, request: Request, source: str, load: Load, stream: Stream | None
    ) -> AnyCaller:
        """Settle the inputs, and refuse what the model cannot take."""

    @abstractmethod
    def row_check(self, request: Request, profile: Profile) -> RowCheck:
        """No weights are fetched."""

    @abstractmethod
    def row_inputs(self, caller: Any, request: Request, rows: list[Row]) -> Any:
        """The caller's inputs, with these rows in place of its own."""

    @abstractmethod
    def stock_caller(self, run: Run) -> AnyCaller:
        """Makes the run's call on its model, loaded again. A changed model is refused."""

    @abstractmethod
    def second_inputs(self, caller: Any, request: Request) -> Any:
        """The caller's inputs with other seeds, and other labels or prompts."""

    @abstractmethod
    def baseline_for(self, stock: Any, run: Run, recorded: Any) -> Any:
        """`recorded`, the stock caller's outputs for the run's inputs, with whatever else
        `agreement` needs of stock to judge the run."""

    @abstractmethod
    def saved_baselines(self, other: Run, progress: Progress) -> Callable[[Run, Run], Any]:
        """Like `baseline_for`, from rows of `other` and the same rows of the run to be judged."""

    @abstractmethod
    def row_files(self, record: Record, outputs: Any) -> Iterator[bytes]:
        """The content of each row's file."""

    @abstractmethod
    def is_whole(self, content: bytes, record: Record, row: int) -> bool:
        """Whether a row's file was written to its end."""

    def array_files(self, record: Record, outputs: Any) -> dict[str, dict[str, np.ndarray]]:
        """A run's safetensors files, by name."""
        return {OUTPUTS_FILE: outputs.arrays()}

    @abstractmethod
    def check_record(self, record: Record) -> None:
        """Raises ValueError if a stored record is damaged."""

    @abstractmethod
    def read_outputs(self, read: Read, inputs: Any) -> Any:
        """Raises ValueError if they are damaged."""

    @abstractmethod
    def agreement(self, stock: Any, side: Any, dtype: str) -> Any:
        """How two sides agree, as `Judgement` holds it."""

    @abstractmethod
    def judge(self, run: Run, other: Run | None, stock: "Stock", with_float32: bool) -> Judgement:
        """Compare `run` with `other`, or else with stock."""


class Stock:
    """A run's model, loaded afresh when it is first needed. Undoing a rule could hide its fault."""

    def __init__(self, kind: Kind, run: Run, progress: Progress) -> None:
        self._kind, self._run, self.progress = kind, run, progress
        self._caller: Any = None
        self.notes: list[str] = []

    def caller(self, inputs: Any) -> Any:
        if self._caller is None:
            from optpipe.runs.subject import offloading_notes

            gc.collect()  # It takes the place of the optimized model.
            self.progress(f"Loading {inputs.model.source}")
            self._caller = self._kind.stock_caller(self._run)
            self.notes = offloading_notes(self._caller.pipe)
        self._caller.use(inputs)
        return self._caller

    def baseline_for(self, run: Run) -> Any:
        caller = self.caller(run.record.inputs)
        return self._kind.baseline_for(caller, run, caller.record()[0])

    def release(self) -> None:
        """Two copies of the model may not fit."""
        self._caller = None
        gc.collect()
