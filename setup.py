"""Builds the C++ core. The rest of the package's description is in pyproject.toml."""

import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("ops/cpu/csrc")
NANOBIND = Path(nanobind.include_dir()).parent
FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma"]
# GCC 12 warns about its own AVX-512 headers wherever they are inlined. Clang does not know the last flag.
QUIET = ["-Wno-unknown-warning-option", "-Wno-uninitialized", "-Wno-maybe-uninitialized"]
AVX512 = [*AVX2, *QUIET, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-DLANES=16"]

# The oldest instruction set comes first. Each build has its own copy of the standard library's templates,
# and the linker keeps only the first copy, so that copy must run on the processors of all the builds.
INSTRUCTION_SETS = {
    "x86_64": {
        "avx2": [*AVX2, "-DLANES=8"],
        "avx512": AVX512,
        "avx512_bf16": [*AVX512, "-mavx512bf16", "-DDOT_BF16"],
    },
    "aarch64": {"neon": ["-DLANES=4"]},
}

if platform.system() != "Linux" or platform.machine() not in INSTRUCTION_SETS:
    raise SystemExit("radixserve needs Linux, on x86-64 or 64-bit Arm.")


class BuildCore(build_ext):
    """Compiles the kernels once for each instruction set, and links them all into one module."""

    def build_extension(self, ext: Extension) -> None:
        def compile_one(name: str, source: Path, flags: list[str]) -> str:
            folder = f"{self.build_temp}/{name}"
            return self.compiler.compile(
                [str(source)], folder, include_dirs=ext.include_dirs, extra_postargs=FLAGS + flags
            )[0]

        jobs = [("nanobind", NANOBIND / "src/nb_combined.cpp", ["-Os", "-DNB_COMPACT_ASSERTIONS"])]
        for name, flags in INSTRUCTION_SETS[platform.machine()].items():
            jobs.append((name, SOURCE / "kernels.cpp", [f"-DISA={name}", *flags]))
        with ThreadPoolExecutor() as pool:
            ext.extra_objects = list(pool.map(lambda job: compile_one(*job), jobs))
        self.force = True
        super().build_extension(ext)


setup(
    cmdclass={"build_ext": BuildCore},
    ext_modules=[
        Extension(
            "radixserve.ops.cpu._core",
            [str(SOURCE / "bindings.cpp"), str(SOURCE / "threads.cpp")],
            include_dirs=[str(NANOBIND / "include"), str(NANOBIND / "ext/robin_map/include")],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            language="c++",
        )
    ],
)
