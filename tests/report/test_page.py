import errno
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import corral
from corral.estimators.table_report import table_report
from corral.report import figures

COLUMNS = ["<script>document.title='run'</script>", '"><img src=x>', r"$\frac{a$ {{ 7 * 7 }}", "房屋面积"]
CLASSES = ["</td></table><marquee>", "&lt;b&gt; $x^$", "优良"]
TARGET = "<!-- <iframe>"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def report():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 4)), columns=COLUMNS)
    labels = pd.Series(np.array(CLASSES)[np.digitize(frame.sum(axis=1), [-1, 1])], name=TARGET)
    return table_report(corral.CorralClassifier("fast", random_state=0).fit(frame, labels), frame, labels)


def assert_names_are_text(html):
    page = Page(html)
    assert {*COLUMNS, *CLASSES, TARGET, "Corral report"} <= set(page.texts)
    assert not {"script", "img", "marquee", "iframe", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") >= 2


def test_names_stay_text_in_a_page_that_needs_no_other_file(report):
    assert_names_are_text(html := report.to_html())
    assert not re.search(r"url\((?!#)|@import", html)


@pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")
def test_a_browser_shows_the_page(report, tmp_path):
    report.save(tmp_path / "report.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom window-size=900,2400"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    paths = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), *paths, (tmp_path / "report.html").as_uri()]
    assert_names_are_text(
        subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    )
    with Image.open(tmp_path / "page.png") as picture:
        pixels = np.asarray(picture.convert("RGB"))
    for colour in ((0x1F, 0x6F, 0x8B), (0xC2, 0x57, 0x1A)):
        assert (pixels == colour).all(-1).sum() > 300


@pytest.mark.filterwarnings("error")
def test_labels_in_plots_stay_text(report):
    name = r"损失 $\frac{<b>$"
    assert name in Page(figures.learning_curves(replace(report.findings[0], loss_name=name))).texts


def test_a_report_replaces_only_a_report(report, tmp_path):
    report.save(path := tmp_path / "report.html")
    replace(report, subject="the second").save(path)
    assert "the second" in path.read_text("utf-8")
    path.write_text("<html>mine</html>")
    for taken in (path, tmp_path):
        with pytest.raises(corral.CorralError, match="something else"):
            report.save(taken)
    assert path.read_text() == "<html>mine</html>"


def test_a_full_disk_leaves_the_old_report_whole(report, tmp_path, monkeypatch):
    def write_half(path, text, **options):
        path.write_bytes(text.encode()[:1000])
        raise OSError(errno.ENOSPC, "No space left on device")

    report.save(path := tmp_path / "report.html")
    before = path.read_bytes()
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(corral.CorralError, match="Free some space"):
        report.save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]
