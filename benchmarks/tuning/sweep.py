"""Times other values of each constant in a device's tuning.h.

Usage: python benchmarks/tuning/sweep.py cpu | cuda

Each value gets its own build of workloads.cpp. The builds run in turns, and the best time of each
is compared with that of the unchanged source.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROUNDS = 30
# Each constant maps to the values to try, and to the workloads in workloads.cpp that it affects.
TRIALS = {
    "cpu": {
        "kBlockElements": ("512 8192", "sliced"),
        "kTileElements": ("4096 32768", "transposed image"),
        "kTileColumnBytes": ("64 256", "transposed"),
        "kPrefetchColumns": ("0 4", "transposed"),
        "kGrainSize": ("4096 262144", "tiny small"),
        "kShuffleGrainSize": ("4096 1048576", "shuffle_tiny shuffle_small"),
        "kNonTemporalAbove": ("0 1ll<<40", "medium flat"),
        "kPrefetchFrom": ("0 1ll<<40", "small medium flat"),
        "kLoadPrefetchBytes": ("512 16384", "medium flat"),
        "kStorePrefetchBytes": ("256 16384", "medium"),
    },
    "cuda": {
        "kThreadBits": ("7 9", "flat transposed shuffle"),
        "kPackBytes": ("8 32", "flat narrowing"),
        "kLineBytes": ("16", "offset"),
        "kSplitEndsAbove": ("1<<14 1ll<<40", "scaled_offset scaled_offset_small"),
        "kTileElements": ("2048 32768", "transposed image"),
        "kTileBytes": ("10<<10 40<<10", "transposed image"),
        "kTileRows": ("32 128", "transposed"),
        "kFullTile": ("0", "transposed_24"),
        "kBoxElements": ("8192", "transposed_7 transposed_odd"),
        "kBoxBytes": ("13<<10 36<<10", "transposed_7 transposed_odd"),
        "kSeamBytes": ("16 64", "transposed_odd"),
        "kShortRow": ("1", "image_last"),
        "kBatchRepeats": ("1 16", "list"),
        "kBatchBytes": ("3<<10 28<<10", "list list_tiny"),
        "kLaunchAloneAbove": ("1<<14 1ll<<40", "list_transposed_small list_transposed"),
        "kMaxShuffleTileBytes": ("8<<10 40<<10", "shuffle"),
        "kMinShuffleTileBytes": ("1<<10 24<<10", "shuffle_small"),
        "kShuffleTilesWanted": ("64 4096", "shuffle_small shuffle_medium"),
    },
}
COMPILERS = {
    "cpu": "c++ -std=c++17 -O3 -fopenmp -fno-strict-aliasing -march=native -DTORCHOPS_ISA=avx2",
    "cuda": "nvcc -std=c++17 -O3 --fmad=false -arch=native -x cu",
}


def build(device: str, folder: Path, constant: str, value: str) -> Path:
    shutil.copytree(HERE.parents[1] / "csrc", folder)
    tuning = folder / "engine" / device / "tuning.h"
    if constant:
        tuning.write_text(
            re.sub(rf"\b{constant} = .*;", f"{constant} = {value};", tuning.read_text())
        )
    shuffles = ["-DSHUFFLES"] * (device == "cuda" or "Shuffle" in constant or not constant)
    files = ["-I", str(folder), str(HERE / "workloads.cpp"), "-o", str(folder / "run")]
    subprocess.run([*COMPILERS[device].split(), *shuffles, *files], check=True)
    return folder / "run"


def main(device: str) -> None:
    trials = TRIALS[device]
    others = [(name, value) for name, (values, _) in trials.items() for value in values.split()]
    settings = [("", ""), *others]
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(build, device, Path(root, str(n)), *s) for n, s in enumerate(settings)]
        programs = dict(zip(settings, [job.result() for job in jobs], strict=True))
        every = sorted({name for _, workloads in trials.values() for name in workloads.split()})
        best: dict[tuple[str, str], dict[str, float]] = {setting: {} for setting in settings}
        for _ in range(ROUNDS if device == "cpu" else 1):  # A GPU's times repeat closely.
            for setting, program in programs.items():
                names = trials[setting[0]][1].split() if setting[0] else every
                times = map(float, subprocess.check_output([program, *names]).split())
                for name, time in zip(names, times, strict=True):
                    best[setting][name] = min(time, best[setting].get(name, time))
    print("as it stands, in us:", best["", ""])
    for name, value in others:
        changes = (
            f"{w} {time / best['', ''][w] - 1:+.0%}" for w, time in best[name, value].items()
        )
        print(f"{name} = {value}: {', '.join(changes)}")


if __name__ == "__main__":
    main(sys.argv[1])
