# Run the shell command $1, which is the agent unless a program is to be seen without it.
umount /mnt
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir /dev/pts /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
mount -a 2> /dev/null  # A kernel may lack any of these.
ifconfig lo up
eval "$1"
poweroff -f
