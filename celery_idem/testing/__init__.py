"""The pytest plugin, and the stand-ins for workers and the broker that it uses."""
