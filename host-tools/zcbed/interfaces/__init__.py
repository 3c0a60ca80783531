"""The other users of the kernel's zerocopy machinery. See docs/interfaces.md."""
