"""Losses over a linear layer's logits, which are computed one chunk of tokens at a time."""
