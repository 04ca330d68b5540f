"""The kernel generator: from one run's StableHLO to machine code for many runs.

In the order that a program passes through them:

    stablehlo      reads the module into plain objects
    translate      turns array operations into scalar code, with the rules in `elementwise`,
                   `indexing`, `reductions` and `linear_algebra`, and places the writes
    schedule       drops dead code, places the rest, and finds what differs between runs
    llvm_ir        prints it for one run, or for a run in each lane of a vector
    cpu, cuda      compile and launch it, through `cache`
"""


class UnsupportedError(ValueError):
    """The program has something that the generator lacks. The message names it."""
