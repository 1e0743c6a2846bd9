"""Builds the CPU kernels. Everything else about the package is in pyproject.toml.

Each `name.pyx` in microdl/_kernels/cpu becomes an extension module. If `simd/name.cpp` exists, it is compiled once
for each instruction set and linked in. CONTRIBUTING.md and docs/kernels.md say more.
"""

import os
import platform
import re
import shlex
import sys
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

KERNELS = Path("microdl/_kernels/cpu")
USER_FLAGS = shlex.split(os.environ.get("CXXFLAGS", ""))  # repeated after ours, so that they win
FLAGS = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", *USER_FLAGS]
SIMD_FLAGS = ["-O3", "-fno-wrapv", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
}

# The 16-lane code also compiles to AVX2 instructions, which lets a machine without AVX-512 test its logic.
EMULATE_AVX512 = bool(os.environ.get("MICRODL_EMULATE_AVX512"))
AVX2 = ["-mavx2", "-mfma"]
AVX512 = AVX2 if EMULATE_AVX512 else [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
INSTRUCTION_SETS = {"baseline": ["-DVECTOR_BYTES=16"]}
if platform.machine() in ("x86_64", "amd64"):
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


def with_headers(source):
    """A C++ file and the headers beside it that it includes, directly or not."""
    names = re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
    headers = [source.parent / name for name in names if (source.parent / name).exists()]
    return {source}.union(*map(with_headers, headers))


class BuildKernels(build_ext):
    """Adds the SIMD objects and OpenMP to the extensions that need them."""

    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or min(os.cpu_count() or 1, 8)

    def build_extension(self, extension):
        name = extension.name.rpartition(".")[2]
        source = KERNELS / "simd" / f"{name}.cpp"
        if source.exists():
            extension.extra_objects = [self.compile_simd(source, isa) for isa in INSTRUCTION_SETS]
        extension.depends = [*map(str, with_headers(Path(extension.sources[0]))), *extension.extra_objects]
        if name == "runtime":  # the only module with a parallel loop
            compile_flags, extension.extra_link_args = self.find_openmp()
            extension.extra_compile_args = FLAGS + compile_flags
        super().build_extension(extension)

    def compile_simd(self, source, isa):
        flags = [*FLAGS, *SIMD_FLAGS, *USER_FLAGS, f"-DISA={isa}", *INSTRUCTION_SETS[isa]]
        folder = os.path.join(self.build_temp, isa)
        (target,) = self.compiler.object_filenames([str(source)], output_dir=folder)
        edited = max(map(os.path.getmtime, [*with_headers(source), "setup.py"]))
        if self.force or not os.path.exists(target) or os.path.getmtime(target) < edited:
            self.compiler.compile([str(source)], output_dir=folder, extra_postargs=flags)
        return target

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
    """The extension module built from one .pyx file."""
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        language="c++",
        include_dirs=[str(KERNELS), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("EMULATE_AVX512", str(int(EMULATE_AVX512)))],
        extra_compile_args=FLAGS,
        depends=[*map(str, KERNELS.glob("simd/*.h"))],  # for Cython to copy; each is built against those it includes
    )


modules = [extension(source) for source in sorted(KERNELS.glob("*.pyx"))]
setup(
    ext_modules=cythonize(modules, build_dir="build/cython", compiler_directives=DIRECTIVES, quiet=True),
    cmdclass={"build_ext": BuildKernels},
)
