"""Holds a model's weights in quantised form. docs/quantized-models.md is the user's view.

lazy.py is the tensor that stands for such a weight, layers.py keeps its parts in a module, and
encoding.py makes one from a dense weight. _fuse/quantized_layers.py chooses the modules.
"""
