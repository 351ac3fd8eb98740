"""`tunixctl train`: runs all the services as processes on this machine."""
