"""From a kernel to a running QEMU: the staged root, the host network and the console."""
