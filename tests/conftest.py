import gc
import os
from types import SimpleNamespace

import pytest
import torch

# Triton decides between compiling and interpreting when a kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
import optpipe.kernels  # noqa: F401
from tests.support import fake_graphs, quick_builds

os.environ.pop("TRITON_INTERPRET", None)

# Or each process that compiles would first build and run a program for each instruction set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# With a GPU, everything is built exactly as it is for users.
if not torch.cuda.is_available():
    quick_builds.install()
    gc.set_threshold(50_000)  # By default, collecting takes a tenth of the time of tracing.

needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9),
    reason="this GPU has no fp8",
)


def pytest_collection_finish():
    """Or every full collection of garbage would walk all that the libraries have imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path_factory):
    for name in ("INFERENCE_OPTIMIZE", "INFERENCE_OPTIMIZE_TRITON", "OPTPIPE_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPTPIPE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def capture_at_once(monkeypatch):
    """So that a test's first call goes through its graphs."""
    monkeypatch.setattr("optpipe.transforms.cuda_graphs.graphs.MAX_EAGER_RUNS", 0)


@pytest.fixture
def always_host_bound(monkeypatch):
    """Or another process on the GPU would decide whether a graph pays."""
    monkeypatch.setattr("optpipe.transforms.cuda_graphs.host_bound._MAX_LAG", 1e9)


@pytest.fixture
def device(monkeypatch):
    """The GPU if there is one. Otherwise the CPU, where a fake records and replays graphs."""
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return "cuda"
    fake_graphs.install(monkeypatch)
    return "cpu"


@pytest.fixture
def triton_device(device, monkeypatch):
    """A device on which Triton kernels really run: the GPU, or the CPU with the interpreter."""
    pytest.importorskip("triton")
    # A prefill's graph is three more passes, on padded prompts. Its own tests turn it back on.
    monkeypatch.setattr("optpipe.transforms.decode.prefill.MAX_TOKENS", 0)
    if device == "cpu":
        from tests.support import interpreter

        monkeypatch.setenv("TRITON_INTERPRET", "1")
        interpreter.install(monkeypatch)
    return device


@pytest.fixture
def no_fused_blocks(monkeypatch):
    """FLUX.2, Z-Image, Qwen-Image and Wan then stand for any transformer."""
    reasons = staticmethod(lambda model: iter(["the test wants its stock blocks"]))
    monkeypatch.setattr("optpipe.families.shared.stacks.FusedBlocks.unsupported_reasons", reasons)


@pytest.fixture
def traced_only(monkeypatch):
    """Run the traced graph itself. Keys and guards are settled by then, and compiling is slow."""
    programs = {}

    def package(program, package_path, **_):
        programs[str(len(programs))] = program.module()
        with open(package_path, "w") as file:  # noqa: PTH123
            file.write(str(len(programs) - 1))

    def load(path, *_):
        with open(path) as file:  # noqa: PTH123
            module = programs[file.read()]
        return SimpleNamespace(run=lambda inputs: list(module(inputs)))

    def wrap(program, options, folder):
        package(program, folder / "wrapper.py")

    compiling = "optpipe.transforms.compile"
    monkeypatch.setattr(f"{compiling}.generic.GenericBlock.backend", staticmethod(wrap))
    monkeypatch.setattr(
        f"{compiling}.wrapper.Wrapper", lambda folder, _: load(folder / "wrapper.py")
    )
    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", package)
    monkeypatch.setattr(torch._C._aoti, "AOTIModelPackageLoader", load)
