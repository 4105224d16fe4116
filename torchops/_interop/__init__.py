"""The operators under torch's other systems. With _torch.py, the home of its private names."""
