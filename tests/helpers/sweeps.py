"""Parameters of sweeps that a GPU runs whole, and the CPU only with --stress."""

import pytest


def gpu_and_stress_cases(*values, **options):
    """Returns two cases of `values`: one for a GPU, and one for the CPU that needs --stress."""
    return [
        pytest.param(*values, "cpu", marks=pytest.mark.stress, **options),
        pytest.param(*values, "cuda", marks=pytest.mark.cuda, **options),
    ]


def sample(values, quick):
    """Returns cases without a device. Values that are not in `quick` need --stress."""
    return [x if x in quick else pytest.param(x, marks=pytest.mark.stress) for x in values]


def cases(values, quick):
    """Returns cases of `value, device`. On the CPU, values not in `quick` need --stress."""
    found = [case for value in values for case in gpu_and_stress_cases(value)]
    return [
        pytest.param(*case.values) if case.values[1] == "cpu" and case.values[0] in quick else case
        for case in found
    ]
