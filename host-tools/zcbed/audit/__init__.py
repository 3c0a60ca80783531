"""A program's own use of zerocopy, judged under each condition that a kernel may give it."""
