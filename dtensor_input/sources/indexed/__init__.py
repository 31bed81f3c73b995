"""The source that joins an order and a table."""
