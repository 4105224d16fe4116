"""Loads the programs in examples/."""

import runpy

from helpers.paths import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))
