"""The program, which is the one description of a computation, and all that is derived from it."""
