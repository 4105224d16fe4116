"""What is behind torchops.optim."""
