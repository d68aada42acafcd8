"""What runs in a process: sending, executing, leases, waking workers and sweeping."""
