"""What a dataset holds, for people and for scripts. See docs/inspecting.md."""
