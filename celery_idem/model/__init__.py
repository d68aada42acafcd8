"""Values only: keys, runs, interests, job specs, and the text that they are stored as."""
