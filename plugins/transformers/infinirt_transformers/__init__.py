"""Makes `rt.graphed(model)` replay transformers' `generate`, and sentence-transformers' `encode`."""
