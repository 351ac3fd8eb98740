"""Reads a run, and shows it in a terminal or writes it as a trace."""
