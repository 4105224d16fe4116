"""Keeps Dynamo from tracing into given_scales. It is imported only while compiling.

The functions run as eager code when the graph is traced again. Only then is it known whether they
are inside a transform, which rearranges its arguments in its own way.
"""

from __future__ import annotations

import torch

from torchops._ops import given_scales

decode = torch.compiler.allow_in_graph(given_scales.decode)
encode = torch.compiler.allow_in_graph(given_scales.encode)
encode_across_rows = torch.compiler.allow_in_graph(given_scales.encode_across_rows)
