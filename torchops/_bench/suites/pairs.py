"""Times `cast` on all 289 dtype pairs, beside eager torch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

from torchops._bench import data
from torchops._bench.case import EAGER, Case, Config
from torchops._bench.workloads.casts import cast_workload
from torchops._dtypes import DTYPES


def cases(config: Config) -> Iterator[Case]:
    counts = (config.elements,) if config.cuda or config.quick else (2**16, 2**21, 2**25)
    for count, pair in itertools.product(counts, itertools.product(DTYPES, DTYPES)):
        size = data.power_name(count)
        prepare = partial(cast_workload, config, *pair, count, peers=(EAGER,))
        yield Case(f"{data.pair_name(*pair)} {size}", prepare)
