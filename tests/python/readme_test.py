"""The README's commands print what it shows, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
import unittest

from support import PROGRAMS, ROOT


class ReadmeTest(unittest.TestCase):
    def test_its_commands_print_what_it_shows(self):
        blocks = re.findall(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
        sessions = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks), re.MULTILINE)
        self.assertTrue(sessions)
        for command, shown in sessions:
            program, *arguments = shlex.split(command)
            printed = subprocess.check_output([PROGRAMS / program, *arguments], cwd=ROOT, text=True)
            self.assertEqual(printed.strip(), shown.strip(), command)

    def test_links_name_files_that_exist(self):
        for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
            prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
            for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
                self.assertTrue((page.parent / link).exists(), f"{page.name}: {link}")


if __name__ == "__main__":
    unittest.main()
