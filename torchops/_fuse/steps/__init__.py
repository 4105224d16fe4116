"""Fuses the memory-bound steps of any module, by tracing what its forward does.

segments.py finds or makes the plan for a call. A trace runs the forward under path_guard.py and
recording.py. Its graph goes through rewrites.py and grouping.py, and plans.py writes the function
that later calls run. cutting.py splits a forward that cannot be traced whole.
"""
