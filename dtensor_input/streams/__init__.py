"""Shards that can only be iterated."""
