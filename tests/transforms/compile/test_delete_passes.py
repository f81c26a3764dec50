"""Naming passes: in profiles, on the command line, and to Inductor."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config
from torch._inductor.fx_passes import joint_graph, post_grad

import optpipe
from optpipe.errors import ProfileError
from optpipe.profile import load_profile
from optpipe.rules import Skip
from optpipe.rules.delete_passes import DeletePasses
from optpipe.runtime.override import find_override
from optpipe.transforms.compile.forward import StaticForward
from optpipe.transforms.compile.passes import (
    INDUCTOR_PASSES,
    OWN_PASSES,
    check_names,
    inductor_options,
    run_passes,
)
from tests.transforms.compile.test_passes import ONCE_EACH, attend, export, noise

LISTED = [name for name, entry in INDUCTOR_PASSES.items() if entry.switch is None]


@pytest.fixture(scope="module")
def inductor_source():
    files = Path(config.__file__).parent.rglob("*.py")
    return "\n".join(path.read_text(encoding="utf-8") for path in files)


def test_each_switch_is_one_that_inductor_reads(inductor_source):
    switches = [entry.switch for entry in INDUCTOR_PASSES.values() if entry.switch]
    assert len(set(switches)) == len(switches)
    for switch in switches:
        assert isinstance(getattr(config, switch), bool)
        assert f"config.{switch}" in inductor_source


def test_a_listed_name_disables_that_pass_and_no_other(inductor_source):
    call = r'GraphTransformObserver\(\s*[\w.]+,\s*f?"([\w{}]+)"\s*\)\.apply_(?:graph|gm)_pass'
    rounds = range(max(len(post_grad.pass_patterns), len(joint_graph.pass_patterns)))
    real = {name.format(i=i) for name in re.findall(call, inductor_source) for i in rounds}
    for deleted in [LISTED, *([name] for name in LISTED)]:
        setting = inductor_options(deleted)["disabled_passes"]
        assert {name for name in real if name.upper() in setting} == set(deleted)


def test_our_own_passes_mean_nothing_to_inductor():
    assert inductor_options(OWN_PASSES) == {}


@pytest.mark.parametrize(
    ("name", "function", "operation"),
    [
        ("remove_noop_ops", lambda x: x.clone().sin(), "clone"),
        ("constant_fold_uniform_value", lambda x: (x * torch.ones_like(x)).sin(), "mul"),
    ],
)
def test_deleting_a_pass_changes_inductors_graph(name, function, operation):
    def stop(graph):
        """Report the graph, and spare the test a C++ build."""
        raise RuntimeError("The graph: " + " ".join(str(node.target) for node in graph.nodes))

    def final_graph(deleted):
        options = inductor_options(deleted) | {"post_grad_custom_post_pass": stop}
        program, inputs = export(function, noise(4)), ([noise(4)],)
        with pytest.raises(RuntimeError, match="The graph: ") as seen:
            torch._inductor.aot_compile(program.module(), inputs, options=options)
        return str(seen.value)

    assert f"aten.{operation}" not in final_graph([])
    assert f"aten.{operation}" in final_graph([name])


def test_a_program_that_every_pass_changed_builds_with_no_inductor_pass(tmp_path):
    def function(x, *weights):
        return attend(x.double().float(), *weights) + torch.arange(16).sin()

    inputs = [noise(64, 16, 4), *(noise(16, 4, seed=seed) for seed in range(3))]
    program = export(function, *inputs)
    assert run_passes(program, ()) == ONCE_EACH
    package = torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(tmp_path / "built.pt2"),
        inductor_configs=inductor_options(INDUCTOR_PASSES),
    )
    inputs = [tensor / 2 for tensor in inputs]
    built = torch._inductor.aoti_load_package(package)
    torch.testing.assert_close(built(inputs), function(*inputs))


@pytest.mark.parametrize(
    ("wrong", "nearest"),
    [("fold_constant", "fold_constants"), ("remove_noop_ops,stable_sort", "remove_noop_ops")],
)
def test_an_unknown_name_is_refused_with_the_nearest(wrong, nearest):
    for check in (check_names, inductor_options):
        with pytest.raises(ValueError, match=f"Did you mean '{nearest}'"):
            check([wrong])


def test_the_listing_has_every_name_and_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from optpipe.cli import main; main()"
    out = subprocess.check_output([sys.executable, "-c", script, "passes"], text=True)
    for name in (*OWN_PASSES, *INDUCTOR_PASSES):
        assert name in out.split()


def test_a_profile_may_list_the_names_directly():
    short = load_profile({"rules": [{"delete_passes": ["fold_constants"]}]})
    full = load_profile({"rules": [{"delete_passes": {"passes": ["fold_constants"]}}]})
    assert short.rules == full.rules == load_profile(short.to_dict()).rules
    assert short.rules[0].passes == ["fold_constants"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("delete_passes: [fold]", "no pass 'fold'"),
        ("delete_passes: fold_constants", "must be a list"),
        ("concat_qkv: [fold_constants]", "takes `key: value` pairs"),
    ],
)
def test_a_mistake_is_reported_at_its_line(tmp_path, rule, message):
    (tmp_path / "mine.yaml").write_text(f"rules:\n  - compile\n  - {rule}\n")
    with pytest.raises(ProfileError, match=f"mine.yaml:3: .*{message}"):
        load_profile(tmp_path / "mine.yaml")


def test_the_rule_brings_in_compile_and_tells_it_the_names():
    model = torch.nn.Linear(4, 4).eval()
    names = ["remove_noop_ops", "Fold_Constants", "fold_constants"]
    with optpipe.optimize(model, {"rules": [{"delete_passes": names}]}):
        static = find_override(model, StaticForward)
        assert static.deleted_passes == ("fold_constants", "remove_noop_ops")
    assert not static.deleted_passes


def test_the_rule_says_when_nothing_is_compiled():
    target = SimpleNamespace(modules=torch.nn.Linear(4, 4).named_modules)
    assert list(DeletePasses().match(target)) == [Skip("nothing is compiled")]
