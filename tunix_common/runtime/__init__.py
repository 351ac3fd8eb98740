"""What every service's process has in common: its start, its telemetry and its exit."""
