"""What operators see and do, in the dashboard and on the command line."""
