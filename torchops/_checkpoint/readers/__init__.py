"""One reader for each format of checkpoint, under the name of its `quant_method`.

A reader has these members:

    PARTS    the endings of the names of a quantised weight's tensors. What precedes is their stem
    WEIGHT   the ending that gives the weight's own name. A tensor of that name is a part too
    check    refuses settings that it does not know, before anything is read
    read     returns a weight's Packing and Parts, from the settings and its Stored tensors
"""

from __future__ import annotations

from typing import Any

from torchops._checkpoint.readers import awq, compressed_tensors, fp8, gpt_oss, gptq, modelopt

READERS: dict[str, Any] = {
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "mxfp4": gpt_oss,
    "modelopt": modelopt,
    "awq": awq,
    "gptq": gptq,
}
