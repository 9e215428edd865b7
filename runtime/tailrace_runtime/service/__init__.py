"""What every service process has: settings, a lifecycle, status routes, logs, metrics and traces."""
