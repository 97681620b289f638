"""Greedy decoding of Qwen3 and Llama checkpoints: one captured step, replayed for every token."""
