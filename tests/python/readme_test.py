"""The manual's links lead somewhere. tests/package/ runs what its pages show."""

import re
import unittest

from support import ROOT


class ReadmeTest(unittest.TestCase):
    def test_links_name_files_that_exist(self):
        for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
            prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
            for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
                self.assertTrue((page.parent / link).exists(), f"{page.name}: {link}")


if __name__ == "__main__":
    unittest.main()
