"""A virtio ring driver that makes the kernel under test a vhost-net host. See docs/vhost.md."""
