"""Runs a test file's cases on two gloo processes. The file calls `run_rank` as its main."""

import datetime
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

if not (dist.is_available() and dist.is_gloo_available()):
    pytest.skip("needs torch.distributed with gloo", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh


class Cases(dict):
    def add(self, case):
        self[case.__name__] = case
        return case


def run_both(file, folder):
    """Runs `file` as two ranks. Returns each rank's traceback for each case, empty if it passed."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, file, str(rank), str(folder)], env=environment)
        for rank in range(2)
    ]
    try:
        for process in ranks:
            process.wait(600)
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def as_tests(cases):
    """Returns a test for each case. The fixture `rank_failures` runs a file's two ranks once."""

    @pytest.mark.parametrize("case", cases)
    def test(rank_failures, case):
        for rank, outcomes in enumerate(rank_failures):
            assert case in outcomes, f"rank {rank} ended early"
            assert not outcomes[case], f"rank {rank}: {outcomes[case]}"

    return test


def shared_folder():
    return Path(sys.argv[2])


def run_rank(cases):
    rank, folder = int(sys.argv[1]), shared_folder()
    store = dist.FileStore(str(folder / "store"), 2)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    mesh, outcomes = init_device_mesh("cpu", (2,)), {}
    for name, case in cases.items():
        torch.manual_seed(0)
        try:
            case(mesh)
            outcomes[name] = ""
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
