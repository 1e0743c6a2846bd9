"""Builds the CPU kernels and the engine. Everything else about the package is in pyproject.toml.

Each `name.pyx` in microdl/_kernels/cpu becomes an extension module. If `simd/name.cpp` exists, it is compiled once
for each instruction set and linked in. Each `name.py` in microdl/_engine that has a `name.pxd` becomes one too.
CONTRIBUTING.md and docs/kernels.md say more.

pip builds in a new environment each time, so the files' dates say nothing. Results are kept in build/kernels instead,
named by a hash of all that went into them.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig
import tempfile
import threading
from pathlib import Path

import Cython
import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

KERNELS, ENGINE, KEPT = Path("microdl/_kernels/cpu"), Path("microdl/_engine"), Path("build/kernels")
USER_FLAGS = shlex.split(os.environ.get("CXXFLAGS", ""))  # repeated after ours, so that they win
FLAGS = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-fno-plt", *USER_FLAGS]
SIMD_FLAGS = ["-O3", "-fno-wrapv", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
}
# The engine must do just what it does as Python, so its annotations stay mypy's alone and every check stays on.
ENGINE_DIRECTIVES = {"language_level": 3, "annotation_typing": False, "nonecheck": True, "auto_pickle": False}

# The 16-lane code also compiles to AVX2 instructions, which lets a machine without AVX-512 test its logic.
EMULATE_AVX512 = bool(os.environ.get("MICRODL_EMULATE_AVX512"))
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = AVX2 if EMULATE_AVX512 else [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
INSTRUCTION_SETS = {"baseline": ["-DVECTOR_BYTES=16"]}
if os.environ.get("_PYTHON_HOST_PLATFORM", platform.machine()).endswith(("x86_64", "amd64")):  # set to cross-compile
    INSTRUCTION_SETS |= {"avx2": ["-DVECTOR_BYTES=32", *AVX2], "avx512": ["-DVECTOR_BYTES=64", *AVX512]}

# Ways to ask for OpenMP, as (compiler flags, linker flags): GCC and Clang, then Apple's Clang with Homebrew's libomp.
OPENMP_SPELLINGS = [(["-fopenmp"], ["-fopenmp"])] + [
    (["-Xpreprocessor", "-fopenmp", f"-I{prefix}/include"], [f"-L{prefix}/lib", "-lomp"])
    for prefix in ("/opt/homebrew/opt/libomp", "/usr/local/opt/libomp")
]
NO_OPENMP = """
********************************************************************************
WARNING: this compiler has no OpenMP, so microdl will run on ONE thread.
Install it (macOS: brew install libomp; Clang on Debian: apt install libomp-dev)
and install microdl again.
********************************************************************************
"""


def with_imports(source):
    """A C++ or Cython file and those of ours that it includes or cimports, directly or not."""
    text = source.read_text()
    named = [source.parent / name for name in re.findall(r'^(?:#include|cdef extern from) "(.+)"', text, re.MULTILINE)]
    named += [Path(f"{name.replace('.', '/')}.pxd") for name in re.findall(r"^from (\S+) cimport", text, re.MULTILINE)]
    named += [source.with_suffix(".pxd")] if source.suffix in (".py", ".pyx") else []
    return {source}.union(*(with_imports(path) for path in named if path.exists()))


class BuildKernels(build_ext):
    """Adds the SIMD objects and OpenMP to the extensions that need them, and builds only what has changed."""

    translating = threading.Lock()  # Cython is not safe in threads

    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or min(os.cpu_count() or 1, 8)

    def kept(self, source, suffix, settings, make):
        """The file that `make` builds from `source`. Only the latest with each suffix is kept."""
        tools = [getattr(self.compiler, name, None) for name in ("compiler_so", "compiler_so_cxx", "linker_so")]
        texts = [path.read_text() for path in sorted(with_imports(source) | {Path("setup.py")})]
        digest = hashlib.sha256(repr((tools, texts, settings)).encode()).hexdigest()[:16]
        path = KEPT / f"{source.stem}-{digest}{suffix}"
        if self.force or not path.exists():
            KEPT.mkdir(parents=True, exist_ok=True)
            for stale in KEPT.glob(f"{source.stem}-*{suffix}"):
                stale.unlink()
            Path(shutil.copy(make(), f"{path}.part")).replace(path)  # so that Ctrl-C leaves no half of one
        return str(path)

    def build_extension(self, extension):
        source, target = Path(extension.sources[0]), Path(self.get_ext_fullpath(extension.name))
        if (simd := KERNELS / "simd" / f"{source.stem}.cpp").exists():
            extension.extra_objects = [self.compile_simd(simd, isa) for isa in INSTRUCTION_SETS]
        if source.stem == "runtime":  # the only module with a parallel loop
            compile_flags, extension.extra_link_args = self.find_openmp()
            extension.extra_compile_args = FLAGS + compile_flags

        def make():
            directives = ENGINE_DIRECTIVES if source.parent == ENGINE else DIRECTIVES
            with self.translating:
                (translated,) = cythonize(
                    [extension], build_dir=self.build_temp, compiler_directives=directives, quiet=True, force=True
                )
            extension.sources = translated.sources
            target.unlink(missing_ok=True)
            build_ext.build_extension(self, extension)
            return target

        versions = Cython.__version__, numpy.__version__
        settings = versions, extension.extra_objects, extension.extra_compile_args, extension.define_macros
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.kept(source, sysconfig.get_config_var("EXT_SUFFIX"), settings, make), target)

    def compile_simd(self, source, isa):
        flags = [*FLAGS, *SIMD_FLAGS, *USER_FLAGS, f"-DISA={isa}", *INSTRUCTION_SETS[isa]]

        def make():
            return self.compiler.compile([str(source)], os.path.join(self.build_temp, isa), extra_postargs=flags)[0]

        return self.kept(source, f".{isa}.o", flags, make)

    def find_openmp(self):
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text("#include <omp.h>\nint main() { return omp_get_max_threads() < 1; }\n")
            for compile_flags, link_flags in OPENMP_SPELLINGS:
                try:
                    objects = self.compiler.compile([str(probe)], output_dir=folder, extra_postargs=compile_flags)
                    self.compiler.link_executable(
                        objects, "probe", folder, extra_postargs=link_flags, target_lang="c++"
                    )
                except (CompileError, LinkError):
                    continue
                return compile_flags, link_flags
        print(NO_OPENMP, file=sys.stderr)
        return [], []


def extension(source):
    """The extension module built from one file."""
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        language="c++",
        include_dirs=[str(KERNELS), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("EMULATE_AVX512", str(int(EMULATE_AVX512)))],
        extra_compile_args=FLAGS,
        depends=[*map(str, KERNELS.glob("simd/*.h"))],  # for Cython to copy beside its C++
    )


sources = [*KERNELS.glob("*.pyx"), *(each.with_suffix(".py") for each in ENGINE.glob("*.pxd"))]
setup(ext_modules=[*map(extension, sorted(sources))], cmdclass={"build_ext": BuildKernels})
