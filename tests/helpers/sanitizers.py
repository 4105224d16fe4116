"""Compiles C++ test programs with the address and undefined-behaviour sanitizers, and runs them."""

import os
import subprocess

from helpers.paths import NATIVE
from torchops._build import recipe, tools

SANITIZE = [
    "-std=c++17",
    # These two flags halve the time to compile, and keep every check.
    "-Og",
    "--param=asan-instrumentation-with-call-threshold=0",
    "-Wno-unused-command-line-argument",  # clang has no such parameter
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
]


def run(*command, **environment):
    done = subprocess.run(
        [str(part) for part in command],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def listed(values):
    return "{" + ", ".join(map(str, values)) + "}"


def run_cases(tmp_path, header, cases, *sources):
    calls = "".join(f"case{number}::check(); " for number in range(len(cases)))
    head = f'#include "{header}"\n#define TORCHOPS_FUNCTOR'
    tail = f'int main() {{ {calls}std::printf("%d cases", current_case); }}'
    (tmp_path / "cases.cpp").write_text("\n".join([head, *cases, tail]))
    quickly = ["-O0", "-Dalways_inline="]
    flags = [*recipe.CPU_FLAGS, *SANITIZE, *quickly, "-iquote", recipe.SOURCES, "-iquote", NATIVE]
    sources = [tmp_path / "cases.cpp", *(recipe.SOURCES / source for source in sources)]
    run(*tools.cxx_compiler("to test"), *flags, *sources, "-o", tmp_path / "test")
    return run(tmp_path / "test")
