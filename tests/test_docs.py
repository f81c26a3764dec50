import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_rule_reference_is_current():
    command = [sys.executable, "scripts/write_rule_reference.py"]
    written = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert written == (ROOT / "docs/rules.md").read_text(), f"Run: {command[1]} > docs/rules.md"


def test_links_between_pages_resolve():
    links = [
        page.parent / link
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
