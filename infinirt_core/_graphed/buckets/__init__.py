"""Rounding lengths up to buckets, and cutting results back."""
