"""Makes the operators work with Dynamo, Inductor, export, DTensor, vmap and fake tensors.

This package and _torch.py are where torch's private APIs are used.
"""
