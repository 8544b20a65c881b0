"""Editing labels by config, with `data.exclude`, `data.rename` and `data.corrections`. No source is changed."""
