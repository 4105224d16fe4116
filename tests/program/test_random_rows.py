"""Tests seeded random functions of rows against eager torch in float64, with their gradients."""

import pytest
from helpers.random_rows import random_call
from helpers.row_functions import check


@pytest.mark.parametrize("seed", range(12))
def test_random_program(device, seed):
    check(*random_call(seed, device))
