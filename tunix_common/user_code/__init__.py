"""Loads and calls the classes and functions that users write, and converts what they return."""
