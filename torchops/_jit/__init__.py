"""From a Python function to a kernel: trace, program, derivative, source, compiler, cache."""
