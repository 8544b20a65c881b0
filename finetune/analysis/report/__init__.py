"""`report.html`, from what a run folder holds."""
