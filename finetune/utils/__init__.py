"""Helpers that know nothing of images or models. Each file has one job."""
