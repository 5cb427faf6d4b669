"""Makes a build self-contained, with every library that it needs but the machine's own.

    bundle.py archive BUILD VERSION    writes BUILD/onnx-opt-VERSION-linux-x86_64.tar.gz
    bundle.py wheel BUILD FOLDER       puts the Python package's compiled parts into FOLDER

A Python process has often loaded other releases of libstdc++, Abseil, protobuf and ONNX, and the
loader would mix their symbols with those of ours. So in a wheel each library gets a name of its
own, and so does each symbol that it defines. Only onnxopt's own keep theirs, for C++ extensions.
ONNX Runtime has loaded a libstdc++ too, so the archive has such a set for the provider alone.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# There must be one unwinder in a process, and any libgcc_s since GCC 4.3 will do.
MACHINES_OWN = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|util|gcc_s)\.so")
# AMD's plug-in looks for ROCm by itself.
TOOLKITS = ["/usr/local/cuda/lib64"]
PYPI_TOOLKITS = ["$ORIGIN/../../nvidia/cu13/lib", "$ORIGIN/../../nvidia/cudnn/lib"]
KEPT_SYMBOLS = re.compile(r"_Z.*7onnxopt|OnnxOpt|PyInit_|CreateEpFactories$|ReleaseEpFactory$")
PRIVATE = "onnxopt"
PROVIDER = "libonnxopt_ort_provider.so"


def run(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def setting(build: Path, name: str) -> str:
    found = re.search(rf"^{name}:\w+=(.*)$", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    return found[1] if found else ""


def environment(build: Path) -> Path:
    return Path(setting(build, "CMAKE_STRIP")).parents[1]


def dependencies(files: Iterable[Path]) -> dict[str, Path]:
    """By the names that they are asked for. The toolkits are left to the plug-ins."""
    found = re.findall(r"^\t(\S+) => (/.*) \(0x", run("ldd", *files), re.MULTILINE)
    return {name: Path(path) for name, path in found if not MACHINES_OWN.match(name)}


def copy(build: Path, source: Path, destination: Path) -> Path:
    destination.parent.mkdir(parents=True, exist_ok=True)
    run(setting(build, "CMAKE_STRIP"), "--strip-unneeded", source, "-o", destination)
    destination.chmod(0o755)
    return destination


def copy_licences(build: Path, libraries: Iterable[Path], folder: Path) -> None:
    """Those of the conda packages that the libraries come from."""
    prefix = environment(build)
    taken = {os.path.relpath(library.resolve(), prefix.resolve()) for library in libraries}
    for path in prefix.glob("conda-meta/*.json"):
        record = json.loads(path.read_text())
        if taken.isdisjoint(record["files"]):
            continue
        texts, place = (
            Path(record["extracted_package_dir"], "info/licenses"),
            folder / record["name"],
        )
        if texts.is_dir():
            shutil.copytree(texts, place, dirs_exist_ok=True)
        place.mkdir(parents=True, exist_ok=True)
        (place / "PACKAGE").write_text(
            f"{record['name']} {record['version']}: {record['license']}\n"
        )


def set_search_path(file: Path, *folders: str) -> None:
    # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH and holds for dependencies too.
    run("patchelf", "--remove-rpath", file)
    run("patchelf", "--force-rpath", "--set-rpath", ":".join(folders), file)


def forget_this_machine(build: Path, tree: Path) -> None:
    """The installer has written the environment's path into some libraries, and an old search path
    stays in a file's strings. Nothing reads either, so slashes take their place."""
    own = (environment(build), build, ROOT)
    folders = {os.fsencode(f) for path in own for f in (path, path.resolve())}
    # A string starts there, so that a checkout at /src leaves the compiler's own ".../src" alone.
    paths = b"|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
    pattern = re.compile(rb"(?<![\w./+-])(?:" + paths + rb")(?=[/:\0])")
    for file in tree.rglob("*"):
        if file.is_file() and (data := file.read_bytes()).startswith(b"\x7fELF"):
            file.write_bytes(pattern.sub(lambda found: b"/" * len(found[0]), data))


def archive(build: Path, version: str) -> None:
    name = f"onnx-opt-{version}-linux-x86_64"
    tree = build / "package" / name
    shutil.rmtree(tree.parent, ignore_errors=True)
    run("cmake", "--install", build, "--prefix", tree, "--strip")
    programs = sorted(tree.glob("bin/*"))
    # Other projects' libraries stand apart, so that they do not hide a user's own copies.
    libraries = dependencies(programs)
    copy_licences(build, libraries.values(), tree / "share/doc/onnx-opt/licenses")
    for soname, path in libraries.items():
        if not path.resolve().is_relative_to(tree.resolve()):
            set_search_path(copy(build, path, tree / "lib/onnxopt" / soname), "$ORIGIN")
    if (tree / "lib" / PROVIDER).exists():
        (tree / "lib" / PROVIDER).unlink()
        isolate(build, {}, tree / "lib/onnxopt-provider", TOOLKITS)
    for program in programs:
        set_search_path(program, "$ORIGIN/../lib", "$ORIGIN/../lib/onnxopt")
    for library in tree.glob("lib/*.so"):
        toolkits = TOOLKITS if "_hip_" in library.name else []
        set_search_path(library, "$ORIGIN", "$ORIGIN/onnxopt", *toolkits)
    exports = tree / "lib/cmake/onnxopt/onnxopt-targets.cmake"
    exports.write_text(re.sub(r'(/lib/onnxopt):[^;">]*', r"\1", exports.read_text()))
    forget_this_machine(build, tree)

    def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return entry

    with tarfile.open(build / f"{name}.tar.gz", "w:gz", compresslevel=6) as file:
        file.add(tree, name, filter=anonymous)
    print(build / f"{name}.tar.gz")


def symbols(build: Path, file: Path, which: str) -> set[str]:
    """Without the absolute ones, which are the names of versions."""
    lines = run(setting(build, "CMAKE_NM"), "--dynamic", "--format=posix", which, file).splitlines()
    return {line.split()[0].partition("@")[0] for line in lines if line.split()[1] != "A"}


def isolate(
    build: Path, modules: dict[Path, Path], folder: Path, toolkits: list[str]
) -> Iterable[Path]:
    """Copies each of `modules` to its place beside `folder`, and the plug-ins and all libraries
    into that, under private names. Returns where the libraries came from."""
    provider = [path for path in [build / "lib" / PROVIDER] if path.exists()]
    libraries = dependencies([*modules, *provider])
    sonames = {
        name: name.replace(".so", f"-{PRIVATE}.so", 1)
        for name in libraries
        if not name.startswith("libonnxopt_")
    }
    files = {
        copy(build, path, folder / sonames.get(name, name)): ["$ORIGIN"]
        for name, path in (libraries | {path.name: path for path in provider}).items()
    }
    for plugin in [build / f"lib/libonnxopt_hip_{vendor}.so" for vendor in ("amd", "nvidia")]:
        if modules or plugin.exists():  # A wheel must have both.
            files[copy(build, plugin, folder / plugin.name)] = ["$ORIGIN", *toolkits]
    for module, place in modules.items():
        files[copy(build, module, place)] = [f"$ORIGIN/{folder.name}"]

    defined = {file: symbols(build, file, "--defined-only") for file in files}
    private = {name for names in defined.values() for name in names if not KEPT_SYMBOLS.match(name)}
    for file, search_path in files.items():
        used = (defined[file] | symbols(build, file, "--undefined-only")) & private
        with tempfile.NamedTemporaryFile("w") as table:
            table.writelines(f"{name} {name}.{PRIVATE}\n" for name in sorted(used))
            table.flush()
            run("patchelf", "--rename-dynamic-symbols", table.name, file)
        needed = [
            name for name in run("patchelf", "--print-needed", file).split() if name in sonames
        ]
        edits = [word for name in needed for word in ("--replace-needed", name, sonames[name])]
        run("patchelf", "--set-soname", file.name, *edits, file)
        set_search_path(file, *search_path)
    return libraries.values()


def wheel(build: Path, package: Path) -> None:
    modules = {path: package / path.name for path in build.glob("python/onnxopt/_native.*.so")}
    libraries = isolate(build, modules, package / "lib", PYPI_TOOLKITS + TOOLKITS)
    copy_licences(build, libraries, package / "lib/licenses")
    shutil.copy(build / "python/onnxopt/_native.pyi", package)
    forget_this_machine(build, package)


if __name__ == "__main__":
    kind, folder, last = sys.argv[1:]
    if kind == "archive":
        archive(Path(folder).absolute(), last)
    else:
        wheel(Path(folder).absolute(), Path(last))
