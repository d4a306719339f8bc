"""Row layouts: indexes over a split's tokens. Needs only NumPy."""
