"""What every other package stands on: `Documents`, ragged arrays and errors. Needs only NumPy."""
