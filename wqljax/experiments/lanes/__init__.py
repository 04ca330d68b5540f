"""Many runs in the lanes of a CPU's vector unit."""
