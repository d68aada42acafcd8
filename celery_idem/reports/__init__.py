"""What the dashboard, the command line and the metrics show. Nothing here writes, or imports Django."""
