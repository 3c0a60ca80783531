"""From what the user names to a bootable kernel: images, packages, sources and builds."""
