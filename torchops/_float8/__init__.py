"""Runs the three matrix products of a linear layer in float8. docs/float8.md gives the recipe.

encoding.py makes any program write float8, and products.py multiplies what it wrote. linear.py is
one layer by itself; _fuse/steps/float8_stage.py joins layers with the kernels around them.
"""
