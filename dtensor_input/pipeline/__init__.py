"""One epoch on one client: read ahead, agree, pad, and keep the position."""
