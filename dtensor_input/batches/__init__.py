"""From examples to the leaves of a batch: collation, signatures and padding."""
