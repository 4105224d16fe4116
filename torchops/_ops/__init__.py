"""The public functions. Most try the extension's fast path, and else check and use torch.ops."""
