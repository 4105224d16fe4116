"""Tests nn.quantize on a tiny model of each family of transformers and diffusers."""

import pytest
import torch
from helpers import families
from helpers.quantized_models import quantized_and_dense, quantized_names
from helpers.sweeps import sample

FAMILIES = [*families.DIFFUSERS, *families.transformers_families()]


@pytest.mark.filterwarnings("ignore:torchops.nn.quantize found no dense weight")
@pytest.mark.parametrize("family", sample(FAMILIES, ["t5", "falcon"]))
def test_a_family_computes_with_the_decoded_weights(family):
    try:
        stock, inputs = families.tiny_model(family)
        assert all(
            x.isfinite().all() for x in families.results_and_gradients(stock, inputs).values()
        )
    except Exception as error:
        pytest.skip(f"the stock model does not run at this size: {type(error).__name__}")
    model, dense = quantized_and_dense(stock, "int8")
    if not quantized_names(model):
        pytest.skip("it has no weight to quantise")
    found, wanted = (families.results_and_gradients(x, inputs) for x in (model, dense))
    torch.testing.assert_close(found["result"], wanted["result"], rtol=1e-3, atol=1e-3)
    families.assert_as_exact_as_stock(found, wanted, wanted)
