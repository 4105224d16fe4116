"""From a program to a loaded kernel."""
