"""Two operations on two CPUs, one of which is held at each point where that can matter."""
