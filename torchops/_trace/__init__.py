"""The front end: traces a Python function into a program, and caches the trace under guards."""
