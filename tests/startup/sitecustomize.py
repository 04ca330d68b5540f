"""Python runs this first in each interpreter that a test starts. It saves a sixth of a command."""

import atexit
import gc

# Imports and tracing make millions of objects that stay. By default the collector passes over them
# far too often, and again at exit.
gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
