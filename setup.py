"""Builds each binding in _ext/bindings into a module of planner._native."""

import hashlib
import os
import re
import runpy
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("_ext")
INCLUDE_DIRS = [NATIVE, Path("planner/execution/replay/kernels")]
OBJECTS = Path("build/objects")
FLAGS = ["-std=c++20", "-O3", "-fno-math-errno", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"]
# Fused multiply-adds would make floating-point scores, and so plans, differ between machines.
FLAGS += ["-ffp-contract=off"]
EXTRA_FLAGS = os.environ.get("PLANNER_CXXFLAGS", "").split()


def with_headers(source: Path) -> set[Path]:
    """The source and every header of ours that it includes, directly or not."""
    found, pending = {source}, [source]
    while pending:
        for name in re.findall(r'#include "(.+)"', pending.pop().read_text("utf-8")):
            headers = {folder / name for folder in INCLUDE_DIRS if (folder / name).exists()}
            pending += headers - found
            found |= headers
    return found


class BuildNative(build_ext):
    """Compiles in parallel, and only the files whose text, headers or flags have changed."""

    def compile_cached(self, source: Path) -> str:
        flags = FLAGS + EXTRA_FLAGS
        key = hashlib.sha256(repr((self.compiler.compiler_so, flags)).encode())
        for path in sorted(with_headers(source)):
            key.update(path.read_bytes())
        cached = OBJECTS / f"{source.stem}-{self.get_ext_filename(key.hexdigest()[:16])}.o"
        if not cached.exists():
            with tempfile.TemporaryDirectory(dir=OBJECTS) as scratch:
                includes = [str(folder) for folder in INCLUDE_DIRS]
                [built] = self.compiler.compile(
                    [str(source)], scratch, include_dirs=includes, extra_postargs=flags
                )
                Path(built).replace(cached)
        return str(cached)

    def build_extensions(self) -> None:
        OBJECTS.mkdir(parents=True, exist_ok=True)
        bindings = [Path(extension.sources[0]) for extension in self.extensions]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(self.compile_cached, bindings + sorted(NATIVE.rglob("*.cpp"))))
        with tempfile.TemporaryDirectory() as scratch:
            self.compiler.create_static_lib(objects[len(bindings) :], "algorithms", scratch)
            library = self.compiler.library_filename("algorithms", output_dir=scratch)
            for extension, binding in zip(self.extensions, objects, strict=False):
                self.compiler.link_shared_object(
                    [binding, library],
                    self.get_ext_fullpath(extension.name),
                    extra_postargs=EXTRA_FLAGS,
                    target_lang="c++",
                )

    def run(self) -> None:
        self.force = True  # the cache above decides what is stale, not file times
        super().run()
        digest = runpy.run_path("planner/_native/sources.py")["digest_sources"](Path())
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        (folder / "_built_from.py").write_text(f'DIGEST = "{digest}"\n')


setup(
    cmdclass={"build_ext": BuildNative},
    ext_modules=cythonize(
        [
            Extension(f"planner._native.{path.stem}", [str(path)], language="c++")
            for path in sorted(NATIVE.glob("bindings/*.pyx"))
        ],
        build_dir="build/cython",
        include_path=[str(NATIVE / "bindings")],
        compiler_directives={"language_level": 3},
        quiet=True,
    ),
)
