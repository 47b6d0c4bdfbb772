"""The HTML report, as text and as rendered by a browser."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import flowunc
from flowunc.distributions import Laplace

MARKUP = '<img src=x onerror="document.title=1"><b>$\\oops$ & 流れ {{ 7 * 7 }}'
CHROMIUM_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
    --disable-background-networking --disable-component-update --allow-file-access-from-files
    --dump-dom"""

# The report contains no script, so a second page loads it in an iframe and dumps its state.
INSPECTOR_HTML = """<pre></pre><iframe src="report.html" width="400" onload="
    const page = this.contentDocument, all = (tags) => [...page.querySelectorAll(tags)];
    document.querySelector('pre').textContent = JSON.stringify({
        text: page.body.textContent,
        sources: all('[src], [href], script').map((tag) => (tag.src || '').slice(0, 11)),
        widths: all('img').map((image) => image.naturalWidth),
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    })"></iframe>"""


@pytest.fixture(scope="module")
def report():
    random = np.random.default_rng(0)
    image = random.integers(1, 256, (40, 60, 3), np.uint8)
    examples = [
        {"name": name, "subset": MARKUP, "image1": image, "image2": image, "flow": flow}
        for name, flow in zip(
            (MARKUP, "not UTF-8 \udcff"), random.normal(size=(2, 40, 60, 2)), strict=True
        )
    ]

    def predict_laplace(image1, image2):
        return Laplace(np.zeros((40, 60, 2), np.float32), np.log(image1[..., :2] / np.float32(99)))

    return flowunc.evaluate(
        {MARKUP: predict_laplace, "plain": lambda *_: np.ones((40, 60, 2))}, examples
    )


def test_html_escapes_names(report):
    for page in report.to_html(), report._repr_html_():
        assert "&lt;img src=x" in page
        assert "<img src=x" not in page
        assert b"not UTF-8 \\udcff" in page.encode()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_html_renders_images_and_literal_names_in_browser(report, tmp_path):
    report.save(tmp_path)
    (tmp_path / "inspector.html").write_text(INSPECTOR_HTML)
    command = ["chromium", *CHROMIUM_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [(tmp_path / "inspector.html").as_uri()]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    page_state = json.loads(html.unescape(re.search("<pre>(.*)</pre>", output, re.DOTALL)[1]))

    assert page_state["text"].count(MARKUP) >= 5
    assert f"{report.scores[0].estimates['ause_per_image'].value:.3f}" in page_state["text"]
    assert page_state["sources"] == ["data:image/"] * 7  # Three plots, and two examples per model.
    assert min(page_state["widths"]) > 500
    assert page_state["overflow"] == 0  # At 400 px, only tables and images scroll horizontally.
