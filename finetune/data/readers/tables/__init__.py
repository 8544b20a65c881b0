"""Reads tables of images and labels, in the many forms that spreadsheets and scripts save them in.

The steps are in these modules:

1. `formats` parses a file or a DataFrame into rows of text, in every way that it might be meant.
2. `detection` picks the right way and the column of image paths, and `header` finds the column names. The result is a
   `table.Table`.
3. `paths` searches for the folder that holds the images, and `file_lookup` finds each cell's file in it.
4. `roles` finds the columns that change what a row means: its split, its group, or whether its label is absent.
5. `labels` finds the label columns. `class_names`, `indicators` and `numbers` each parse one form of label.
6. `reader` runs these steps, and builds a listing for every split.
"""
