"""All 289 dtype pairs, beside eager torch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

from torchops._bench import cast, data
from torchops._bench.case import COPY, EAGER, Case, Config, speedup
from torchops._dtypes import DTYPES


def cases(config: Config) -> Iterator[Case]:
    counts = (config.elements,) if config.cuda or config.quick else (2**16, 2**21, 2**25)
    for count, pair in itertools.product(counts, itertools.product(DTYPES, DTYPES)):
        size = data.power_name(count)
        label, peer = f"cast, all pairs, {size}", COPY if config.cuda else EAGER
        least, mean = (0.8, 0.9) if config.cuda else (0.95, 2.2)
        targets = [speedup(label, least, peer), speedup(label, mean, peer, mean=True)]
        prepare = partial(cast.work, config, *pair, count, peers=(EAGER,))
        yield Case(f"{data.pair_name(*pair)} {size}", prepare, targets)
