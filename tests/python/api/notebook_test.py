"""What a notebook shows of a model."""

import html
import unittest

from api.common import CHAIN, Case
from page_test import BROWSER, answer_of
from placement_test import HOSTILE

import onnxopt

NOTEBOOK = """<!doctype html><meta charset="utf-8"><script>
onmessage = ({ data }) => document.body.append(Object.assign(document.createElement("pre"), {
  textContent: JSON.stringify(data) }));
</script><body>"""
PROBE = """<script>
const names = [...document.querySelectorAll("#nodes tr")].map((row) => row.cells[1].textContent);
parent.postMessage([names, origin], "*");
</script>"""


class NotebookTest(Case):
    def test_a_plain_model_has_no_page(self):
        self.assertIsNone(onnxopt.load(CHAIN)._repr_html_())

    @unittest.skipUnless(BROWSER, "Chromium is not installed")
    def test_the_page_runs_in_a_frame_that_cannot_reach_the_notebook(self):
        model = onnxopt.load(CHAIN)
        model.node("scale").name = HOSTILE
        cell = onnxopt.lower(model, target="cpu", optimize=False)._repr_html_()
        start, end, _ = cell.rpartition('"></iframe>')
        notebook = self.file(
            "notebook.html", f"{NOTEBOOK}{start}{html.escape(PROBE)}{end}".encode()
        )
        # In the notebook's process, the frame's message arrives before virtual time runs out.
        flags = ["--disable-features=IsolateSandboxedIframes", "--virtual-time-budget=10000"]
        self.assertEqual(answer_of(notebook, *flags), [["relu", HOSTILE, "neg"], "null"])
