"""Tests seeded random functions against eager torch in float64, with their gradients."""

import pytest
from helpers import random_axes, random_rows
from helpers.row_functions import check


@pytest.mark.parametrize("seed", range(12))
def test_rows(device, seed):
    check(*random_rows.random_call(seed, device))


@pytest.mark.parametrize("seed", range(24))
def test_views_and_axes(device, seed):
    check(*random_axes.random_call(seed, device))


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(24, 1000))
def test_many_views_and_axes(device, seed):
    check(*random_axes.random_call(seed, device))
