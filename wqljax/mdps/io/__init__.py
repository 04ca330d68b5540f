"""Read tasks from arrays, files and Gymnasium, and write policies.

`FiniteMDP` calls the readers, so they return plain data and do not import it.
"""
