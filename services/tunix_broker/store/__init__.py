"""The run folder. Every SQL statement of the project is in this package."""
