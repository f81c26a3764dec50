"""Time optpipe beside its peers. Sides are built in parallel, then timed one at a time."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch

from optpipe.errors import OptpipeError, abridge
from optpipe.measure.rounds import MIN_ROUNDS
from optpipe.transforms.compile.passes import check_names

from . import caching, decoding, dit, epilogue, exports, language, offload, pipelines, steps, vae
from .plan import Options, keep_caches_in
from .runner import Runner
from .tables import report

SUITES = {
    "caching": caching.suite,
    "decoding": decoding.suite,
    "dit": dit.suite,
    "epilogue": epilogue.suite,
    "exports": exports.suite,
    "language": language.suite,
    "offload": offload.suite,
    "pipelines": pipelines.suite,
    "steps": steps.suite,
    "vae": vae.suite,
}


def pass_names(text: str) -> tuple[str, ...]:
    try:
        return check_names(text.split(","))
    except OptpipeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=SUITES, help="their workers share the GPU's memory")
    add("--models", nargs="+", choices=language.MODELS, default=language.MODELS)
    add("--orders", nargs="+", choices=epilogue.ORDERS, default=epilogue.ORDERS, metavar="0213")
    add("--pipelines", nargs="+", choices=pipelines.CASES, default=["dit"])
    add("--llamas", nargs="+", choices=decoding.CASES, default=["llama-7b"])
    add("--denoisers", nargs="+", choices=steps.CASES, default=["flux", "sd3", "pixart"])
    add(
        "--without",
        action="append",
        type=pass_names,
        default=[],
        metavar="PASS[,PASS]",
        help="also time optpipe with these passes deleted; repeat it for more variants",
    )
    add("--kernels", action="store_true", help="write where the time goes to kernels.txt")
    add("--generic", action="store_true", help="in steps, also time the generic tier")
    add("--rounds", type=int, default=MIN_ROUNDS, help="with fewer, all counts as noise")
    add("--out", type=Path, default=Path("runs/benchmarks"), help="for results.json and the log")
    add("--caches", type=Path, help="keep the compilers' caches here; by default they start empty")
    add("--deadline", type=float, default=300, help="seconds after which builds are given up")
    add("--workers", type=int, default=os.cpu_count(), help="builds at a time")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--tiny", action="store_true", help="small sizes, to try the benchmark itself")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device. To try it without one, add --device cpu --tiny.")
    return given


def set_environment(caches: Path) -> None:
    caches.mkdir(parents=True, exist_ok=True)
    keep_caches_in(caches)
    os.environ.update(
        TORCHINDUCTOR_COMPILE_THREADS="1",
        OMP_NUM_THREADS="1",
        PYTORCH_NVML_BASED_CUDA_CHECK="1",  # Or an import that looks for a GPU would spoil forks.
        PYTHONWARNINGS="ignore:resource_tracker",  # It tidies up after stopped workers.
    )


def main() -> int:
    given = parse_arguments()
    models, orders = tuple(dict.fromkeys(given.models)), tuple(dict.fromkeys(given.orders))
    variants = tuple(dict.fromkeys([(), *given.without]))
    cases = models, orders, tuple(given.pipelines), tuple(given.llamas), tuple(given.denoisers)
    settings = given.kernels, given.rounds, given.generic
    options = Options(given.device, given.tiny, *cases, variants, *settings)
    suites = {name: SUITES[name](options) for name in given.suites}
    given.out.mkdir(parents=True, exist_ok=True)
    for name in ("kernels.txt", "workers.log"):
        (given.out / name).unlink(missing_ok=True)

    runner = Runner(suites, options, given.out)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        set_environment((given.caches or Path(empty)).resolve())
        runner.run(given.workers, given.deadline)

    sections = [f"{runner.machine}; {options.dtype} unless a title says otherwise"]
    for name, suite in suites.items():
        sections.append(report(suite, [r for r in runner.results if r.suite == name]))
    if runner.failures:
        sections.append(f"FAILED: {abridge(runner.failures)}. results.json has the tracebacks.")
    tables = "\n\n".join(sections)
    (given.out / "tables.txt").write_text(tables + "\n")
    print(f"\n{tables}")
    passed = all(result.check and result.check.passed for result in runner.results)
    return 0 if passed and not runner.failures else 1


if __name__ == "__main__":
    sys.exit(main())
