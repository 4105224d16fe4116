"""Oracles, inputs and checks that several test modules share. No test module imports another."""
