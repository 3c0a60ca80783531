"""Random sequences of operations on one socket, judged by the ledger and a small model."""
