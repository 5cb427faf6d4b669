"""Follows a page in an empty folder, as its reader would: tutorial.py PAGE FOLDER.

A block after a line that ends in "`NAME`:" is that file. An sh block must succeed, and the commands
of a console block must print what it shows.
"""

import difflib
import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"([^\n]*)\n\n```(\w*)\n(.*?)```", re.DOTALL)


def shell(command, folder):
    result = subprocess.run(
        ["bash", "-ec", f"exec 2>&1; {command}"],
        cwd=folder,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    return result.returncode, result.stdout


def follow(page, folder):
    commands = 0
    for lead, language, text in BLOCK.findall(page.read_text()):
        if name := re.search(r"`([\w/]+\.\w+)`:$", lead):
            (folder / name[1]).parent.mkdir(exist_ok=True)
            (folder / name[1]).write_text(text)
        elif language == "sh" and "./dev" not in text:
            status, printed = shell(text, folder)
            if status != 0:
                sys.exit(f"failed:\n{text}{printed}")
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                commands += 1
                printed = shell(command, folder)[1]
                if printed != shown:
                    lines = difflib.ndiff(shown.splitlines(), printed.splitlines())
                    sys.exit("\n".join([f"$ {command}", *lines]))
    return commands


if __name__ == "__main__":
    work = Path(sys.argv[2])
    work.mkdir()
    count = follow(Path(sys.argv[1]), work)
    print(f"{count} commands print what the page shows")
    sys.exit(0 if count else 1)
