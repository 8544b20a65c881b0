"""The commands, and how their results and errors are shown."""
