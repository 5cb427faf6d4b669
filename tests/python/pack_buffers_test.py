"""pack-buffers as its users run it."""

import csv
import itertools
import tempfile
import unittest
from pathlib import Path

from support import MODELS, run

PLAIN = "id,lower,upper,size\na,0,2,2048\nb,1,3,1024\nc,2,4,2048\n"
PACKED = "id,lower,upper,size,offset\na,0,2,2048,0\nb,1,3,1024,2048\nc,2,4,2048,0\n"


class PackBuffersTest(unittest.TestCase):
    def setUp(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.input, self.output = folder / "in.csv", folder / "out.csv"

    def pack(self, contents, *flags, status=0):
        self.input.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return run("pack-buffers", self.input, "-o", self.output, *flags, status=status)

    def test_reads_what_spreadsheets_save(self):
        for contents in [
            PLAIN,
            PLAIN.rstrip(),
            PLAIN.replace("2048", "2.048E+03") + "Total,3,9,5120\n",
            "\ufeff" + PLAIN.replace("\n", "\r\n"),
            PLAIN.replace("\n", "\r"),
            PLAIN.replace(",", "\t").encode("utf-16"),
            ("\ufeff" + PLAIN.replace(",", "|")).encode("utf-16-be"),
            PLAIN.replace(",", ";").replace("2048", "2.048,00"),
            "sep=;\n" + PLAIN.replace(",", ";").replace("2048", "2048,00"),
            "Buffers, first try\n\n" + PLAIN.replace("\n", ",,\n") + ",,,,,\n",
            PLAIN.replace("2048", '"2,048"').replace("1024", "1024.0"),
            'Size, "ID" ,note,Upper,Lower\n2048,a,"x,\ny",2,0\n1024,b,,3,1\n2048,c,,4,2',
        ]:
            with self.subTest(contents):
                result = self.pack(contents)
                self.assertEqual(self.output.read_text(), PACKED)
                self.assertIn("height 3072, lower bound 3072, gap 0.00%", result.stdout)

    def test_utf16_is_known_by_its_mark_alone(self):
        self.pack(PLAIN.replace("a,", "é\U0001f600,").encode("utf-16"))
        self.assertIn("\né\U0001f600,0,2,".encode(), self.output.read_bytes())
        self.assertIn("byte order mark", self.pack(PLAIN.encode("utf-16-le"), status=1).stderr)
        for tail in (b"x", b"\x00\xd8x\x00"):
            self.assertIn("damaged", self.pack(PLAIN.encode("utf-16") + tail, status=1).stderr)

    def test_quotes_ids(self):
        self.pack('id;lower;upper;size\n"a,""b";0;1;1\n')
        self.assertIn('\n"a,""b",0,1,1,0\n', self.output.read_text())

    def test_refuses_with_the_line_and_leaves_no_output(self):
        for row, message in [
            ("d,0,1,-4", "line 5: buffer 'd' has the negative size"),
            ("d,3,1,4", "line 5: buffer 'd' has upper 1 below lower 3"),
            ("d,0,1,1.5", "line 5: size: '1.5' is not a whole number"),
            ("d,0,1,1 024", "not a whole number"),
            ('d,0,1,"10,24"', "not a whole number"),
            ("d,0,1,1.000", "two readings"),
            ("d,0,1,1.05E+06", "rounded"),
            ("d,0,1,1E+06", "rounded"),
            ("d,0,1,99999999999999999999", "overflows"),
            ("d,0,1,9223372036854775807", "overflow"),
            ("d,0,1,1,024", "5 cells"),
            ("d,0,1", "no size"),
            ("a,0,1,4", "already used on line 2"),
            ('"d,0,1,4', "never closed"),
        ]:
            with self.subTest(row):
                self.assertIn(message, self.pack(PLAIN + row, status=1).stderr)
                self.assertFalse(self.output.exists())
        self.assertIn("missing: upper", self.pack("id,lower,size\n", status=1).stderr)
        self.assertIn("3072 bytes are live", self.pack(PLAIN, "--capacity=3071", status=1).stderr)
        self.pack(PLAIN, "--capacity=much", status=2)

    @unittest.skipUnless(MODELS, "ONNXOPT_MODELS is not set")
    def test_fits_the_challenging_problems(self):
        assert MODELS
        problems = sorted((MODELS / "packing").glob("*.csv"))
        self.assertTrue(problems)
        for problem in problems:
            capacity = int(problem.stem.split(".")[1])
            self.pack(problem.read_bytes(), f"--capacity={capacity}")
            rows = list(csv.reader(self.output.read_text().splitlines()))[1:]
            boxes = [(int(a), int(b), int(at), int(at) + int(n)) for _, a, b, n, at in rows]
            self.assertLessEqual(max(box[3] for box in boxes), capacity)
            for p, q in itertools.combinations(boxes, 2):
                self.assertTrue(p[1] <= q[0] or q[1] <= p[0] or p[3] <= q[2] or q[3] <= p[2])
