"""The state machine, written once for every store. Its functions only edit a `Transaction`; the engine commits it."""
