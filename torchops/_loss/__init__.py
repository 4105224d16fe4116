"""Losses of a linear layer's outputs, of which only a chunk exists at a time."""
