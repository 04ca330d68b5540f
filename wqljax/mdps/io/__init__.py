"""Reading tasks from arrays, files and Gymnasium, and writing policies."""
