"""The manual: its guides run, its generated pages are current, and its links resolve."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from optpipe.cli.commands import app
from scripts import draw_chart, reference
from tests.support import ROOT
from tests.support.cli_harness import cli_fixture  # noqa: F401
from tests.support.manual import examples_in
from tests.support.tune_harness import InProcess, time_by_rules

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
# The examples of extending.md are installed and run by test_plug_ins and test_declarations.
SLOWER = [pytest.param(guide, marks=pytest.mark.sweep) for guide in ("quality", "small-gpu")]
GUIDES = ["speed-up", "ci", "serving", *SLOWER]


def read(path):
    return path.read_text(encoding="utf-8")


def commands_in(script):
    return [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()]


def examples_of(guide):
    return examples_in(read(ROOT / f"docs/guides/{guide}.md"))


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_runs_as_it_is_written(cli, monkeypatch, guide):
    time_by_rules(monkeypatch, lambda rules: (1 / (1 + len(rules)), 0))  # Rounds take minutes.
    monkeypatch.setattr("optpipe.tune.search.Worker", InProcess)
    monkeypatch.setattr("optpipe.tune.lineup._optpipe", lambda words: cli(*words).status)
    examples, names = [e for e in examples_of(guide) if not e.note.startswith("not run")], {}
    assert examples
    for note, language, text in examples:
        if note.startswith("file: "):
            Path(note.removeprefix("file: ")).write_text(text)
        elif language == "python":
            exec(text, names)
        else:
            for program, *arguments in commands_in(text):
                assert program == "optpipe"
                cli(*arguments)


def test_the_workflow_fails_a_slow_model_and_still_reports(cli):
    Path("release.yaml").write_text(examples_of("ci")[0].text)
    steps = yaml.safe_load(read(ROOT / "examples/gate.yml"))["jobs"]["gate"]["steps"]
    gate, report = (step["run"] for step in steps if step.get("run", "").startswith("optpipe"))
    flags = shlex.split(gate.replace("$MIN_SPEEDUP", "1e9").partition(">")[0])[1:]
    (failure,) = cli(*flags, "--steps", 1, "--batch", 1, status=1).json["gate"]["failures"]
    assert "--min-speedup" in failure
    cli(*shlex.split(report)[1:])
    assert "--min-speedup" in read(Path("report.html"))


def test_examples_that_are_not_run_still_parse():
    commands = get_command(app).commands
    examples = [example for page in PAGES for example in examples_in(read(page))]
    for example in examples:
        if example.language == "python":
            compile(example.text, "the manual", "exec")
    lines = [words for e in examples if e.language == "sh" for words in commands_in(e.text)]
    calls = [words[words.index("optpipe") + 1 :] for words in lines if "optpipe" in words]
    assert calls
    for name, *flags in calls:
        commands[name].make_context(name, flags)


def test_generated_pages_are_current():
    for name, text in reference.pages().items():
        assert read(ROOT / "docs" / name) == text, "Run: python -m scripts.reference"
    chart = read(ROOT / "docs/speed.svg")
    assert chart == draw_chart.chart() + "\n", "Run: python scripts/draw_chart.py > docs/speed.svg"


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", read(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    links = [
        (page.parent / path if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page))
    ]
    assert links
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path, name) for path, name in links if name and name not in anchors_in(path)] == []
