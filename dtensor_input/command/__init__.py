"""The `dtensor-input` command."""
