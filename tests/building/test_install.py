"""Tests installing the project as a user would, and compiling for each GPU. Each takes minutes."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from helpers.paths import ROOT

from torchops._build import recipe

pytestmark = pytest.mark.stress

USE = """
import pathlib, torch, torchops
package = pathlib.Path(torchops.__file__).parent
assert (package / "py.typed").exists()
assert pathlib.Path(torchops.get_include(), "torchops/transform.cuh").is_file()
assert torchops.transform(lambda x: x * 2 + 1, torch.ones(1)).item() == 3
print(package, torchops._extension.native.__file__)
"""


class Environment:
    """A fresh virtual environment outside the checkout, which borrows only this one's packages."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv")
        self.python = folder / "venv" / "bin" / "python"
        (packages,) = (folder / "venv").glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables["TORCHOPS_CACHE_DIR"] = str(folder / "cache")
        self.variables["PATH"] += os.pathsep + str(Path(sys.executable).parent)

    def start(self, *args, cwd=None):
        return subprocess.Popen(
            [self.python, *args],
            cwd=cwd or self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, *args, cwd=None):
        process = self.start(*args, cwd=cwd)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return output

    def repository(self):
        """The working tree, without what git ignores, as a repository of its own."""
        clone = self.folder / "clone"
        subprocess.run(["git", "init", "-q", clone], check=True)
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        subprocess.run([*git, "--work-tree", ROOT, "add", "-A"], check=True)
        subprocess.run([*git, "commit", "-qm", "Copy"], check=True)
        subprocess.run([*git, "reset", "-q", "--hard"], check=True)
        return clone

    def package(self, hook):
        """Builds a wheel or an sdist."""
        clone = self.repository()
        self.run(
            "-c", f"from setuptools import build_meta; build_meta.{hook}('../dist')", cwd=clone
        )
        return str(next((self.folder / "dist").iterdir()))


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_install(source, tmp_path):
    environment = Environment(tmp_path)
    if source == "git":
        target = f"git+{environment.repository().as_uri()}"
    else:
        target = environment.package(f"build_{source}")
    environment.run("-m", "pip", "install", "--no-build-isolation", "--no-deps", target)
    package, library = map(Path, environment.run("-c", USE).split())
    assert tmp_path / "venv" in package.parents and library.parent == package
    assert "cast" in environment.run("-m", "torchops", "demo")
    if source != "wheel":
        return

    # As after an upgrade of torch: the installed library must not even be opened.
    record = json.loads((package / "_C.json").read_text())
    (package / "_C.json").write_text(json.dumps(record | {"torch": "2.0.0"}))
    library.write_bytes(b"built for another torch")
    processes = [environment.start("-c", USE) for _ in range(3)]
    (rebuilt,) = {process.communicate()[0].split()[1] for process in processes}
    assert tmp_path / "cache" in Path(rebuilt).parents


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_cuda_code_compiles(architecture, tmp_path):
    plan = recipe.choose()
    if plan.toolkit is None:
        pytest.skip(plan.reason)
    sources = [path for path in plan.sources if path.suffix == ".cu"]
    nvcc = [plan.toolkit / "bin" / "nvcc", "-std=c++17", *plan.nvcc_flags, "-Werror=all-warnings"]
    subprocess.run([*nvcc, f"-arch=sm_{architecture}", "-c", *sources], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("*.o"))) == len(sources)
