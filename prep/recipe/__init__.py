"""A recipe: its tables as frozen values, and loading them from TOML and flags."""
