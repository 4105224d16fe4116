"""The implementation of torchops.nn.fuse. classes.py applies it; each kind of layer has a file."""
