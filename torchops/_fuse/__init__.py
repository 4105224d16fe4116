"""The implementation of torchops.nn.fuse. classes.py applies it, and lists the kinds of fusion."""
