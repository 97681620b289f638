"""Allocations, views of them, and the caching allocator."""
