"""Our data in other libraries' loops."""
