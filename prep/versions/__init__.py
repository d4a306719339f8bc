"""Looking after a built folder. Start with `version.py`: each command is a walk over a Version."""
