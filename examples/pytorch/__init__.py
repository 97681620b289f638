"""PyTorch models behind `graphed`."""
