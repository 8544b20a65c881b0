"""Reads tables of images and labels, in the many forms that spreadsheets and scripts save them in.

The steps are in these modules:

1. `formats` parses a file or a DataFrame into rows of text, in every way that it might be meant.
2. `detection` picks the right way, and finds the header and the column of image paths.
3. `paths` resolves the cells of that column to files.
4. `labels` and `numbers` find the label columns and parse them.
5. `reader` runs these steps, and builds a listing for every split.
"""
