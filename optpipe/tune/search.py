"""Searching for the fastest profile within a quality budget."""

import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from optpipe.errors import InputError
from optpipe.measure.rounds import Side, Visit, interleave, method, saving
from optpipe.measure.worker import Failed, OutOfTime, Worker
from optpipe.profile import Profile, Tolerance, load_profile, shipped_profiles
from optpipe.runs import Progress
from optpipe.runs.folder import RUNS
from optpipe.runs.kinds import KINDS
from optpipe.runs.request import Request
from optpipe.tune import records
from optpipe.tune.candidates import STOCK, digest, profile_of, title
from optpipe.tune.records import FORMAT_VERSION, Candidate, Finalist, Quality, Search, Setup, Trial
from optpipe.tune.strategy import CLEAR_GAIN, explore, is_lossy
from optpipe.tune.trials import Trials, visit_stock

FINALISTS = 3
"""The fastest that pass on unseen inputs. As many shipped profiles join them."""
HOPELESS_SPEEDUP = 0.8


@dataclass(frozen=True)
class Goal:
    min_psnr: float | None
    max_kl: float | None
    max_memory_bytes: int | None
    budget: float | None
    rounds: int
    skipped_rules: tuple[str, ...]
    check_prompts: tuple[str, ...]
    fresh: bool


def tune(request: Request, start: Profile, goal: Goal, progress: Progress) -> tuple[Search, Path]:
    """`start` says how the model loads, and is a candidate too."""
    with closing(Worker(partial(_bench, request, start, goal.check_prompts))) as worker:
        search, folder = _open(worker.ask("setup"), start, goal, progress)
        skipped = {"parallel", *goal.skipped_rules}
        trials = Trials(search, folder, worker, skipped, goal.budget, progress)
        try:
            explore(trials, list(_profiles(start, skipped)))
        except OutOfTime:
            search.cut_short = True
            progress("The budget is spent")
        allowed = [trial for trial in search.trials if trials.allows(trial.candidate.rules)]
        _decide(search, _check(search, allowed, worker, progress), worker, goal.rounds, progress)
    records.save(search, folder)
    return search, folder


def _bench(*arguments: Any) -> Any:
    """Runs in the worker, which alone needs torch."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    from optpipe.tune.unseen import CheckingBench

    # A progress bar's default lock is a semaphore, which a killed process would leak.
    tqdm.set_lock(threading.RLock())
    return CheckingBench(*arguments)


def _profiles(start: Profile, skipped: set[str]) -> Iterator[Profile]:
    shipped = shipped_profiles()
    auto = load_profile(shipped.pop("auto"))
    kept = [r for r in auto.rules if skipped.isdisjoint([r.name, *r.needs])]
    yield replace(auto, rules=tuple(kept), name="auto" if len(kept) == len(auto.rules) else "")
    yield start
    yield from map(load_profile, shipped.values())


def _open(setup: Setup, start: Profile, goal: Goal, progress: Progress) -> tuple[Search, Path]:
    """The folder is named after the setup, so no other model, input or machine shares it."""
    limits = KINDS[setup.kind].tolerance(start.tolerance, setup.dtype)
    if setup.kind == "text":
        bound = Tolerance(max_kl=limits.max_kl if goal.max_kl is None else goal.max_kl)
    else:
        bound = Tolerance(min_psnr=limits.min_psnr if goal.min_psnr is None else goal.min_psnr)
    created = datetime.now().astimezone().isoformat(timespec="seconds")
    search = Search(FORMAT_VERSION, created, setup, bound, goal.max_memory_bytes)
    folder = RUNS / f"tune-{digest(setup)}"
    if setup.random_weights:
        progress(records.RANDOM_WEIGHTS)
    if not goal.fresh and (folder / records.FILES[Search]).exists():
        earlier = records.read(Search, folder, "Add --fresh to start again.")
        if earlier.setup == setup:
            search.trials, search.step_errors = earlier.trials, earlier.step_errors
            progress(f"Resuming from {len(search.trials)} candidates in {folder}")
    return search, folder


def _check(
    search: Search, trials: list[Trial], worker: Worker, progress: Progress
) -> list[tuple[Trial, Finalist]]:
    """From the fastest down, until enough pass. None of this is taken from an earlier search."""
    passing = [trial for trial in trials if not search.objection(trial)]
    accepted: list[tuple[Trial, Finalist]] = []
    for trial in sorted(passing, key=lambda trial: -(trial.speedup or 0)):
        peers = [other for other, _ in accepted if other.profiles or not trial.profiles]
        # The lossy ones need a lossless one to beat.
        is_rival = not is_lossy(trial.candidate) and all(is_lossy(t.candidate) for t, _ in accepted)
        is_full = len(peers) >= FINALISTS and not is_rival
        if is_full or (peers and (trial.speedup or 0) < HOPELESS_SPEEDUP):
            continue
        progress(f"Checking {title(trial, search.trials)} on unseen inputs")
        finalist, profile = Finalist(trial.key, None), profile_of(trial.candidate)
        search.finalists.append(finalist)
        try:
            finalist.unseen = _worst(worker.ask("judge_unseen", profile))
            if not finalist.unseen.meets(search.bound):
                finalist.rejection = "too far from stock on unseen inputs"
                continue
            trial.quality = worker.ask("judge", profile)  # A rule's code may have changed since.
            finalist.rejection = search.objection(trial)
        except (Failed, InputError) as error:
            finalist.rejection = str(error)
        if not finalist.rejection:
            accepted.append((trial, finalist))
    return accepted


def _worst(qualities: list[Quality]) -> Quality:
    latent_errors = [q.latent_error for q in qualities if q.latent_error is not None]
    return replace(
        max(qualities, key=lambda quality: quality.size),
        latent_error=max(latent_errors, default=None),
        top1=min((q.top1 for q in qualities if q.top1 is not None), default=None),
    )


def _decide(
    search: Search,
    entrants: list[tuple[Trial, Finalist]],
    worker: Worker,
    rounds: int,
    progress: Progress,
) -> None:
    """Time the finalists and stock in turns. A winner must beat stock beyond noise."""

    def visit(entrant: tuple[Trial, Finalist] | None) -> Visit:
        if entrant is None:
            return visit_stock(worker.ask)
        trial, finalist = entrant
        try:
            if not finalist.rejection:
                return worker.ask("visit", profile_of(trial.candidate))
        except (Failed, InputError) as error:
            finalist.rejection = str(error)
        return Visit(0)

    def in_doubt(stock: Side, *sides: Side) -> bool:
        running = [side for (_, f), side in zip(entrants, sides, strict=True) if not f.rejection]
        leader = min(running, key=lambda side: side.seconds, default=stock)
        return leader.seconds * CLEAR_GAIN < stock.seconds and not _beats(leader, stock)

    stock, *sides = interleave([None, *entrants], visit, rounds, progress, in_doubt)
    search.stock, search.method = stock, method(len(stock.round_seconds))
    search.winner = STOCK if search.fits(stock.memory_bytes) else None
    eligible: list[tuple[Trial, Finalist, Side]] = []
    for (trial, finalist), side in zip(entrants, sides, strict=True):
        if finalist.rejection:
            continue
        finalist.side = side
        finalist.seconds_saved = saving(stock.round_seconds, side.round_seconds)
        if not search.fits(side.memory_bytes):
            finalist.rejection = "too much memory"
        elif not _beats(side, stock):
            finalist.rejection = "not clearly faster than stock"
        else:
            eligible.append((trial, finalist, side))
    search.winner = _fastest(eligible) or search.winner


def _fastest(eligible: list[tuple[Trial, Finalist, Side]]) -> Candidate | None:
    """A loss of quality must buy time beyond noise, and so must a profile of the search's own."""
    ranked = sorted(eligible, key=lambda entry: entry[2].seconds)
    lossless = next((side for trial, _, side in ranked if not is_lossy(trial.candidate)), None)
    for trial, finalist, side in ranked:
        if lossless and is_lossy(trial.candidate) and not _beats(side, lossless):
            finalist.rejection = "lossy, and not clearly faster than a lossless one"
    if not (running := [entry for entry in ranked if not entry[1].rejection]):
        return None
    leader, finalist, fastest = running[0]
    for trial, _, side in running if not leader.profiles else ():
        is_as_exact = is_lossy(leader.candidate) or not is_lossy(trial.candidate)
        if trial.profiles and is_as_exact and not _beats(fastest, side):
            finalist.rejection = f"not clearly faster than {trial.profiles[0]}"
            return trial.candidate
    return leader.candidate


def _beats(side: Side, rival: Side) -> bool:
    saved = saving(rival.round_seconds, side.round_seconds)
    return saved.amount > 0 and not saved.within_noise
