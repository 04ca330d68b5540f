"""The command line: flags in, calls to the library, tables out."""
