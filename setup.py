"""Builds the extension. What to compile, and how, is in torchops/_build/recipe.py."""

import importlib.util
import sys
from pathlib import Path

from setuptools import find_packages, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent

# Importing torchops itself would load the extension.
spec = importlib.util.spec_from_file_location("building", ROOT / "torchops/_build/__init__.py")
assert spec is not None
sys.modules["building"] = importlib.util.module_from_spec(spec)
recipe = importlib.import_module("building.recipe")
plan = recipe.choose()


class Build(cpp_extension.BuildExtension):
    def run(self) -> None:
        print(f"torchops: building for {plan.summary()}", file=sys.stderr, flush=True)
        self.force = True  # setuptools would overlook a changed header or torch; ninja does not
        super().run()
        plan.write_record(Path(self.get_ext_fullpath("torchops._C")).parent)


with plan.applied():
    extension = cpp_extension.CUDAExtension if plan.toolkit else cpp_extension.CppExtension
    setup(
        packages=[*find_packages(include=["torchops*"]), "torchops.csrc"],
        ext_modules=[
            extension(
                "torchops._C",
                [str(path.relative_to(ROOT)) for path in plan.sources],
                extra_compile_args={"cxx": plan.cxx_flags, "nvcc": plan.nvcc_flags},
            )
        ],
        cmdclass={"build_ext": Build},
    )
