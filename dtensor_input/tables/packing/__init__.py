"""Documents of unequal length, packed into rows of one length."""
