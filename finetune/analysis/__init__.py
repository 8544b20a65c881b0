"""Analyses that need no training: data audits, backbone ranking, label issues, calibration, saliency and the report."""
