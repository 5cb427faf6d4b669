"""The HTML report, as headless Chromium shows it."""

import html
import json
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from layered import Chain
from onnx import parser
from placement_test import HOSTILE
from support import run

BROWSER = shutil.which("chromium-headless-shell") or shutil.which("chromium")
# It runs after the page's own script, and leaves its answer where --dump-dom shows it.
PROBE = """<script>
const rows = () => [...document.querySelectorAll("#nodes tr")].map(
  (row) => [...row.cells].map((cell) => cell.innerText));
const answer = (() => { %s })();
document.body.replaceChildren(Object.assign(document.createElement("pre"), {
  textContent: JSON.stringify(answer) }));
</script>"""


def answer_of(page, *flags):
    command = [BROWSER, "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom", *flags]
    command += ["--disable-background-networking", f"--user-data-dir={page.parent / 'profile'}"]
    command.append(page.as_uri())
    source = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=300)
    return json.loads(html.unescape(re.search("<pre>(.*)</pre>", source.decode())[1]))


@unittest.skipUnless(BROWSER, "Chromium is not installed")
class PageTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = parser.parse_model("""
            <ir_version: 10, opset_import: ["" : 18]>
            main_graph (float[n,512] x) => (float[n,n] y) {
              [abs] a = Abs(x) [sin] b = Sin(a) [flip] t = Transpose(b) [product] y = MatMul(b, t)
            }""")

    def ask(self, script, name="model.onnx", flags=("--dim=n=4096",)):
        path, page = self.folder / name, self.folder / "report.html"
        path.write_bytes(self.model.SerializeToString())
        flags = ["--placement=gpu-first", "--pin=op:Sin=cpu", "-O0", *flags]
        run("onnx-opt", path, *flags, f"--report={page}")
        page.write_text(page.read_text() + PROBE % script)
        return answer_of(page)

    def test_it_is_titled_with_the_files_name(self):
        name = "<b>résumé & @REPORT@.onnx"
        titles = self.ask('return [document.title, document.querySelector("h1").innerText]', name)
        self.assertEqual(titles, [f"{name} · onnx-opt", f"{name} main_graph"])

    def test_the_table_has_shapes_and_times_and_sorts_and_searches_by_them(self):
        plain, by_time, found = self.ask("""
            const plain = rows();
            document.getElementById("time").click();
            const byTime = rows();
            document.getElementById("search").value = "[512,4096]";
            document.getElementById("search").oninput();
            return [plain, byTime, rows()];""")
        (product,) = [row for row in plain if row[1] == "product"]
        self.assertEqual(product[3], "float[4096,4096]\nfrom float[4096,512], float[512,4096]")

        def microseconds(row):
            number, _, unit = row[4].partition(" ")
            return float(number or 0) * (1000 if unit == "ms" else 1)

        # 17 GFLOP, at a few tens of TFLOP/s.
        self.assertTrue(100 < microseconds(product) < 2000, product)
        self.assertEqual(by_time, sorted(plain, key=microseconds, reverse=True))
        self.assertEqual(sorted(row[1] for row in found), ["flip", "product"])

    def test_it_shows_what_is_streamed_and_each_gpu(self):
        self.model = Chain("y = MatMul(x, a)", (4, 256), [(256, 256)]).model
        self.model.graph.initializer[0].name = self.model.graph.node[0].input[1] = HOSTILE
        script = """
            const of = (query) => [...document.querySelectorAll(query)].map((e) => e.innerText);
            return [...["#weights tr", "#space option", "#streaming", ".strip"].map(of), rows()];"""
        weights, spaces, (cost,), strips, nodes = self.ask(
            script, flags=("--gpus=2", "--gpu-memory=800K")
        )
        kept = [row.split("\t")[-1] for row in weights]
        self.assertEqual(set(kept), {"resident", "streamed, 1 upload"})
        self.assertIn("<img", weights[0])
        self.assertEqual((len(kept), len(strips), spaces[:2]), (8, 2, ["gpu", "gpu:1"]))
        self.assertRegex(cost, r"Uploading 1.5 MiB takes about [\d.]+ us")
        self.assertIn("hip-amd gpu:1", [row[5] for row in nodes])

    def test_names_stay_text_in_each_part(self):
        graph = self.model.graph
        graph.name = graph.node[1].name = graph.node[0].output[0] = graph.node[1].input[0] = HOSTILE
        script = 'return [document.querySelectorAll("img").length, document.body.textContent]'
        shown = 'document.querySelectorAll("script").forEach((each) => each.remove());' + script
        images, text = self.ask(shown)
        self.assertEqual(images, 0)
        # Each comes from one part of the script: summary, regions, causes, buffers and nodes.
        for part in ("placement", "1 copy", "drop the pin", "pinned", HOSTILE):
            self.assertIn(part, text)

        graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
        images, text = self.ask(shown, flags=())
        self.assertEqual(images, 0)
        self.assertRegex(text, r"leave out \d+ buffers of unknown size.*<img")
