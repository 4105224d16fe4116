"""The implementation of torchops.optim."""
