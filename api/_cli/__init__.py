"""The command line.

``main`` parses the arguments with ``parser``, and then imports the module of the chosen command:
``fitting``, ``validation``, ``saved_models`` or ``reproduce``. NumPy is loaded only then, so
``sbmtl --help`` answers at once.
"""
