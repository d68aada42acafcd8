"""The state machine, written once for every store. Its functions only edit a `Txn`; the engine commits it."""
