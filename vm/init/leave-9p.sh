# The first process, once virtme-ng's initramfs has mounted the staged root.
# QEMU cannot save a guest that has a 9p mount, so the root moves into memory.
export PATH=/usr/bin
modprobe -q virtio_console
mount -t tmpfs -o mode=755 root /mnt
cd /mnt
tar xf /boot/root.tar
pivot_root . mnt
exec sh /init "$1"
