"""The command line.

``main`` parses the arguments with ``parser``, and then imports the module of the chosen command:
``fitting``, ``saved_models`` or ``reproduce``. Only those three load NumPy, so ``sbmtl --help``
answers at once.
"""
