"""Times elementwise `transform`: forward, backward, inside torch.compile, and the first call."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from torchops._bench import data
from torchops._bench.case import COMPILE, Case, Config
from torchops._bench.workloads import first_call
from torchops._bench.workloads.elementwise import (
    CHAINS,
    backward_workload,
    compiled_workload,
    forward_workload,
    gated_workload,
)
from torchops._dtypes import name_of


def cases(config: Config) -> Iterator[Case]:
    count, size = config.elements, data.power_name(config.elements)
    usual = torch.float16 if config.cuda else torch.float32
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        headline = f"x * sigmoid(1.702 * x) * y, {name_of(dtype)}" if dtype == usual else None
        prepare = partial(gated_workload, config, dtype, count)
        yield Case(f"gate {name_of(dtype)} {size}", prepare, headline)
    for each in config.sizes:
        for name, fn in CHAINS.items():
            prepare = partial(forward_workload, config, fn, usual, each)
            yield Case(f"{name} chain {name_of(usual)} {data.power_name(each)}", prepare)

    name = f"gate {name_of(usual)} {size}"
    yield Case(f"{name} backward", partial(backward_workload, config, usual, count))
    yield Case(f"{name} broadcast row", partial(gated_workload, config, usual, count, row=True))
    yield Case(
        f"{name} inside torch.compile",
        partial(compiled_workload, config, usual, count),
        requires=COMPILE,
    )
    yield Case("first call, compiling", partial(first_call.workload, config, cached=False))
    yield Case("first call, from the disk cache", partial(first_call.workload, config, cached=True))
