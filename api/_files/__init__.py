"""This package reads users' data files, and writes tables of results.

A file is read in three steps.

1. ``readers`` chooses the module for its format, which gives a ``Table`` of cells as they are
   written.
2. ``cells`` decides whether each cell is a number, a word or a missing value.
3. For a training file, ``dataset`` decides what each column means. Those decisions are the
   *schema*, which is saved with the model. For a later file, ``later_files`` applies the saved
   schema.

Each choice that is made on the way is reported in a *notice*. A function that takes a list
``notices`` appends to it.
"""
