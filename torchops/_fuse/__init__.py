"""What is behind torchops.nn.fuse."""
