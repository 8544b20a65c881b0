"""The `fit`, `validate` and `test` commands. Start reading at `fit.py`, which lists the steps of a run."""
