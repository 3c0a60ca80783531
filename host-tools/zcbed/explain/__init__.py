"""Where the kernel copies a send, taken from kprobes."""
