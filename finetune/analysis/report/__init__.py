"""Writes `report.html` from the files in a run folder."""
