"""`report`. What only a browser can show is left to one."""

import base64
import io
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from optpipe.report import rows
from optpipe.report.markup import aside
from tests.support.cli_harness import cli_fixture, outputs_in  # noqa: F401
from tests.support.text_harness import save_llama
from tests.support.tune_harness import (  # noqa: F401
    InProcess,
    plug_in_fixture,
    profile_file,
    time_by_rules,
)

STORED = Path(__file__).parents[1] / "stored_runs"
MARKUP = '"></p><script>a&&b()</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, cli, *arguments):
        super().__init__()
        cli("report", *arguments)
        self.elements, self.text = [], ""
        source = Path("report.html").read_text(encoding="utf-8")
        self.feed(source)
        assert len(self.all("script")) == 1
        assert all(image["src"].startswith("data:") for image in self.all("img"))
        assert not any(word in source for word in ("://", "href=", "url(", "@import"))

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for name, attributes in self.elements if name == wanted]

    def images(self, alt):
        encoded = (
            image["src"].partition(",")[2] for image in self.all("img") if image["alt"] == alt
        )
        pictures = [Image.open(io.BytesIO(base64.b64decode(data))) for data in encoded]
        return np.array(pictures).transpose(0, 3, 1, 2) / 255 if pictures else []


def test_images_against_a_run_and_against_what_diff_stored(cli, plug_in, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    cli.run("--profile", "stock", "--batch", 3, "--out", "stock")
    cli.run(
        *profile_file("wrong"),
        "--batch",
        3,
        "--out",
        "bad",
        "--benchmark",
        "--repeats",
        1,
        status=1,
    )
    stock, bad = outputs_in("stock")["images"], outputs_in("bad")["images"]
    alone = Page(cli)
    assert (len(alone.images("optimized")), alone.all("input")) == (3, [])
    assert "It differs from stock" in alone.text

    cli("diff", "bad", status=1)
    for page in (Page(cli, "bad"), Page(cli, "bad", "--baseline", "stock")):
        assert len(page.all("input")) == 3
        np.testing.assert_allclose(page.images("baseline"), stock, atol=1 / 255)
        np.testing.assert_allclose(page.images("optimized"), bad, atol=1 / 255)
        for shown, errors in zip(page.images("difference"), abs(bad - stock), strict=True):
            assert np.corrcoef(shown.ravel(), errors.ravel())[0, 1] > 0.99

    shutil.copy("bad/diff.png", "stock")
    assert Page(cli, "stock").all("input") == []
    monkeypatch.setattr(rows, "MAX_ROWS", 1)
    page = Page(cli, "bad", "--baseline", "stock")
    worst = np.square(bad - stock).mean((1, 2, 3)).argmax()
    np.testing.assert_allclose(page.images("optimized")[0], bad[worst], atol=1 / 255)
    assert "The worst 1 of 3 rows" in page.text
    assert "Name two runs" in cli("report", STORED / "v1_text", "--baseline", "bad", status=2).err


def test_a_diff_leaves_its_verdict(cli):
    for name in ("v1", "v1_text", "v2_rows"):
        shutil.copytree(STORED / name, name)
    arrays = outputs_in("v1")
    save_file(arrays | {"images": arrays["images"] / 2}, "v1/outputs.safetensors")
    psnr = cli("diff", STORED / "v1", "v1", "--json", status=1).json["worst"]["psnr"]
    assert all(text in Page(cli, "v1").text for text in ("Failed", f"{psnr:.1f} dBat least"))
    cli("diff", STORED / "v1_text", "v1_text")
    assert all(text in Page(cli, "v1_text").text for text in ("Passed", "top-1100.00%"))
    Path("v1/diff.json").write_text("[")
    assert "Cannot read" in Page(cli, "v1").text
    Path("v2_rows/diff.json").mkdir()  # Unwritable, even for root.
    assert "Cannot write" in cli("diff", STORED / "v2_rows", "v2_rows").out
    assert "all batches" in Page(cli, "v2_rows").text


def test_markup_stays_text(cli):
    flags = "--model", save_llama(Path("<b>")), "--max-new-tokens", 2, "--device", "cpu"
    for name in ("a", "b"):
        cli("run", *flags, "--prompt", MARKUP, "--out", name)
    record = json.loads(Path("b/run.json").read_text())
    record |= {"texts": [MARKUP[::-1]], "profile_name": "<i>"}
    record["inputs"]["model"]["random_weights"] = True
    Path("b/run.json").write_text(json.dumps(record))
    assert MARKUP in Page(cli, "b", STORED / "v1_text").text
    page = Page(cli, "b", "--baseline", "a")
    assert all(text in page.text for text in (MARKUP, MARKUP[::-1], "<i> on", "<b>", "Random w"))
    assert page.all("img") == page.all("i") == []


def test_explain_and_tune(cli, monkeypatch):
    time_by_rules(monkeypatch, lambda rules: (0.5 ** len(rules), 2**20))
    monkeypatch.setattr("optpipe.tune.search.Worker", InProcess)
    flags = "--model", cli.model, "--steps", 1, "--device", "cpu", "--json"
    cli("explain", *flags, *profile_file("hoist_conditioning"), "--out", "why")
    skipped = "--skip", "compile", "--skip", "quantize", "--skip", "simplify_blocks"
    search = cli("tune", *flags, *skipped).json
    page = Page(cli, "why", search["folder"], STORED / "v1")
    assert re.findall(r"(-?\d\d\.\d)% of stock's time saved", page.text) == ["50.0", "25.0"]
    assert "The winner" in page.text
    assert len(page.all("circle")) == len(search["trials"]) > 0
    assert sum(dot["class"] == "winner" for dot in page.all("circle")) == 1

    path = Path("why/explain.json")
    saved = json.loads(path.read_text())
    for change, message in ({"format_version": 2}, "Upgrade"), ({"steps": [1]}, "damaged"):
        path.write_text(json.dumps(saved | change))
        assert message in cli("report", "why", status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "no run here yet"),
        (("absent",), "not a folder"),
        ((STORED / "v1", "--out", "../model/model_index.json"), "is not a report"),
        ([STORED / "v1"] * 33, "at most 32"),
    ],
)
def test_refusals(cli, arguments, message):
    assert message in cli("report", *arguments, status=2).err
    assert not Path("report.html").exists()


def test_many_rows_are_bounded_and_blamed(cli, plug_in, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    Path("rows.txt").write_text("".join(f"{label}\n" for label in range(14)))
    flags = "--inputs", "rows.txt", "--steps", 1, "--batch", 7
    cli.run(*flags, "--profile", "stock", "--out", "stock")
    cli.run(*flags, *profile_file("wrong"), "--out", "bad")
    assert "The first 12 of 14 rows" in Page(cli, "bad").text
    assert len(Page(cli, "bad", "--baseline", "stock").all("input")) == 12
    found = cli("diff", "stock", "bad", "--blame", "--json", status=1).json
    assert found["blame"]["rule"] == "wrong"
    page = Page(cli, "bad")
    assert len(page.all("input")) == 8
    assert all(f"{number}: label {number}" in page.text for number in found["many"]["numbers"])


def test_rows_that_look_alike_keep_their_own_baselines(cli):
    for name in ("stock", "black"):
        cli.run("--profile", "stock", "--batch", 3, "--out", name)
    arrays = outputs_in("black")
    save_file(arrays | {"images": 0 * arrays["images"]}, "black/outputs.safetensors")
    cli("diff", "stock", "black", status=1)
    assert "with itself" in cli("diff", "black", "black").out
    page = Page(cli, "black")
    assert "Failed" in page.text
    np.testing.assert_allclose(page.images("baseline"), arrays["images"], atol=1 / 255)


def test_the_worst_texts_are_shown_beside_their_baselines(cli, plug_in, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    Path("rows.txt").write_text("".join(f"row {number}\n" for number in range(14)))
    flags = "--model", save_llama(Path("llama")), "--max-new-tokens", 2, "--device", "cpu"
    wrong = profile_file({"wrong": {"path": "model.model.layers.1.mlp.down_proj"}})
    cli("run", *flags, *wrong, "--inputs", "rows.txt", "--out", "bad")
    found, page = cli("diff", "bad", "--json", status=1).json, Page(cli, "bad")
    assert "The worst 8 of 14 rows" in page.text
    for number, text in zip(found["many"]["numbers"], found["baseline_texts"], strict=True):
        assert re.search(f"{number}: row {number}[a-z]+baseline{re.escape(text)}", page.text)


def test_a_message_has_code_in_place_of_backticks_and_no_other_markup():
    shown = aside("Run `optpipe <diff>` <b>or `not")
    assert "Run <code>optpipe &lt;diff&gt;</code> &lt;b&gt;or `not" in shown
