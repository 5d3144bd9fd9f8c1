"""`torch.compile(module, backend="tensorkiln")`. PyTorch finds `backend.py` by an entry point."""
