"""Looking after a built dataset: versions, garbage, checksums and copies."""
