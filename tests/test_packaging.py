"""The wheel works away from the checkout, and the pins fit the declared ranges."""

import os
import subprocess
import sys
import tomllib
import zipfile
from itertools import chain
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel").resolve()
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in files if "__pycache__" not in path.parts}


def test_the_wheel_holds_the_package_its_data_and_the_profiles(unpacked):
    profiles = {f"shipped_profiles/{name}" for name in files_in(ROOT / "profiles")}
    assert files_in(unpacked / "optpipe") == files_in(ROOT / "optpipe") | profiles


def test_the_wheel_works_from_another_folder(unpacked, tmp_path):
    script = """
import sys
from importlib.metadata import distribution
from pathlib import Path

import optpipe
from optpipe.profile import load_profile, shipped_profiles

site = Path(sys.argv[1])
assert Path(optpipe.__file__).is_relative_to(site)
for name, path in shipped_profiles().items():
    assert path.is_relative_to(site)
    load_profile(name)
load_profile({"rules": [{"remap_keys": {"preset": "facebook_dit"}}]})
pipe = optpipe.load("demo", device="cpu")
optpipe.optimize(pipe, "dit_fast.yaml")
print(pipe([pipe.labels["red circle"]], num_inference_steps=1).images[0].size)

(command,) = distribution("optpipe").entry_points.select(group="console_scripts")
sys.argv = ["optpipe", "profiles"]
command.load()()
"""
    result = subprocess.run(
        [sys.executable, "-c", script, unpacked],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(unpacked)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "(64, 64)" in result.stdout
    assert "dit_fast" in result.stdout


def test_every_dependency_is_pinned_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): version for name, version in pairs}
    assert not any("+" in version for version in pins.values()), "PyPI has no local versions"
    assert "triton" not in pins, "It would conflict with the one that CUDA builds of torch pin"
    declared = chain(project["dependencies"], *project["optional-dependencies"].values())
    for requirement in map(Requirement, declared):
        if requirement.name != "triton":
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.sweep
def test_bench_works_from_the_wheel(unpacked, tmp_path):
    (tmp_path / "yaml.py").write_text("raise ImportError('from the working folder')")
    flags = ["bench", "--profile", "auto", "--steps", "1", "--repeats", "1", "--no-compile"]
    result = subprocess.run(
        [sys.executable, "-P", "-m", "optpipe", *flags],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(unpacked)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("### demo on ") and " passed |" in result.stdout
