"""What users call: jobs, flows, batches, events and queries."""
