"""Index -> rows: arrays, columns, Arrow and Python objects."""
