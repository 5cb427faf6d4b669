"""Follows a page as its reader would: tutorial.py PAGE FOLDER [HALF].

A block after a line that ends in "`NAME`:" is that file. An sh block must succeed, unless it
installs onnx-opt. The commands of a console or pycon block must print what it shows. Of the
chapters "In ...", only HALF is followed.
"""

import difflib
import doctest
import os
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


def follow(page, folder, half):
    chapters = re.split(r"(?m)^(?=## )", page.read_text())
    chosen = [each for each in chapters if each.startswith(f"## {half}") or each[:6] != "## In "]
    commands, names = 0, {}
    for lead, language, text in BLOCK.findall("".join(chosen)):
        if name := re.search(r"`([\w/]+\.\w+)`:$", lead):
            (folder / name[1]).parent.mkdir(exist_ok=True)
            (folder / name[1]).write_text(text)
        elif language == "sh" and not re.search(r"/dev |pip install", text):
            status, printed = shell(text, folder)
            if status != 0:
                sys.exit(f"failed:\n{text}{printed}")
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(text, names, page.name, None, None)
            failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(
                test, clear_globs=False
            )
            commands, names = commands + tried, test.globs
            if failed:
                sys.exit(1)
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                commands += 1
                printed = shell(command, folder)[1]
                if printed != shown:
                    lines = difflib.ndiff(shown.splitlines(), printed.splitlines())
                    sys.exit("\n".join([f"$ {command}", *lines]))
    return commands


if __name__ == "__main__":
    source, work = (Path(argument).absolute() for argument in sys.argv[1:3])
    work.mkdir(exist_ok=True)
    os.chdir(work)
    sys.path.insert(0, str(work))
    count = follow(source, work, "".join(sys.argv[3:]))
    print(f"{count} commands print what the page shows")
    sys.exit(0 if count else 1)
