"""Turns a program into a loaded kernel: writes its C++, compiles it and caches the code."""
