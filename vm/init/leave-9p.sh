# The first process, once virtme-ng's initramfs has mounted the staged root.
# QEMU cannot save a guest that has a 9p mount, so the root moves into memory.
export PATH=/usr/bin
modprobe -q virtio_console
mount -t tmpfs -o mode=755 root /mnt
cd /mnt
# Uncached, as the root is, 9p would fetch each page by itself.
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=524288,cache=loose zcbed.root /host
tar xf /host/boot/root.tar
umount /host
pivot_root . mnt
exec sh /init "$1"
