"""One reader for every kind of data source.

To add a kind, subclass `base.Reader` in a new file, and add the class to `registry.READERS`.
"""
