"""Between strings and tokens."""
