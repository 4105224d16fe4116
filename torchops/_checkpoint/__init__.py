"""Reads and writes the checkpoints of transformers models. docs/checkpoints.md is the user's view.

files.py opens a folder, and source.py turns its tensors into weights with one of the readers.
export.py puts a weight into the compressed-tensors format, and destination.py writes a folder.
loading.py, saving.py and converting.py are the three jobs.
"""
