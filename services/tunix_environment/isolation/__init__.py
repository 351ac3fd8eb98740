"""`isolation: process`: each episode's environment runs in a child process of the host."""
