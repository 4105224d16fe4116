"""Builds the extension, at install time or again for another torch or GPU.

setup.py loads this folder as a package of its own, so it imports nothing else of torchops.
"""
