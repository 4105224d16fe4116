"""All 289 dtype pairs, beside eager torch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

from torchops._bench import cast, data
from torchops._bench.case import COPY, EAGER, Case, Config, speedup
from torchops._dtypes import DTYPES


def cases(config: Config) -> Iterator[Case]:
    targets = [speedup("cast, all pairs", 0.9, COPY, mean=True)] if config.cuda else []
    for pair in itertools.product(DTYPES, DTYPES):
        prepare = partial(cast.work, config, *pair, config.elements, peers=(EAGER,))
        yield Case(data.pair_name(*pair), prepare, targets)
