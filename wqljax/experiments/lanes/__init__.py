"""Many runs in the lanes of a CPU's vector unit, with the same bits as one run alone."""
