import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    "script, page", [("write_rule_reference", "rules.md"), ("draw_chart", "speed.svg")]
)
def test_generated_pages_are_current(script, page):
    command = [sys.executable, f"scripts/{script}.py"]
    written = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert written == (ROOT / "docs" / page).read_text(), f"Run: {command[1]} > docs/{page}"


def test_links_between_pages_resolve():
    links = [
        page.parent / link
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
