// SPDX-License-Identifier: GPL-2.0-only
/*
 * The parts of an exported program. It gets each definition whose name it uses,
 * and each header whose comment matches one of its words.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>		/* inet_pton|hton[sl] */
#include <err.h>		/* errx */
#include <errno.h>		/* errno|E[A-Z]+ */
#include <fcntl.h>		/* open|openat|fcntl|splice|vmsplice|O_[A-Z]+ */
#include <limits.h>		/* INT_MAX */
#include <net/if.h>		/* ifreq|if_nametoindex */
#include <netinet/ether.h>	/* ether_aton */
#include <netinet/in.h>		/* IPPROTO_\w+|sockaddr_in6?|IP(V6)?_\w+ */
#include <netinet/tcp.h>	/* TCP_\w+ */
#include <netinet/udp.h>	/* UDP_\w+ */
#include <poll.h>		/* poll */
#include <pthread.h>		/* pthread_create */
#include <sched.h>		/* setns|sched_yield */
#include <stdlib.h>		/* calloc|atexit */
#include <string.h>		/* mem(set|cpy|mem)|strcpy */
#include <sys/eventfd.h>	/* eventfd|eventfd_write */
#include <sys/ioctl.h>		/* ioctl */
#include <sys/mman.h>		/* mmap|munmap|mprotect|madvise|memfd_create */
#include <sys/resource.h>	/* setrlimit */
#include <sys/sendfile.h>	/* sendfile */
#include <sys/socket.h>		/* socket|recvmsg|recv|getsockopt */
#include <sys/syscall.h>	/* SYS_\w+ */
#include <sys/uio.h>		/* iovec */
#include <sys/wait.h>		/* waitpid */
#include <time.h>		/* sock_extended_err|timespec */
#include <unistd.h>		/* errx */
#include <linux/capability.h>	/* CAP_\w+ */
#include <linux/errqueue.h>	/* sock_extended_err */
#include <linux/filter.h>	/* sock_fprog */
#include <linux/if_packet.h>	/* sockaddr_ll|PACKET_\w+ */
#include <linux/if_tun.h>	/* TUN\w+ */
#include <linux/io_uring.h>	/* io_uring_\w+ */
#include <linux/sock_diag.h>	/* SK_MEMINFO_\w+ */
#include <linux/sockios.h>	/* SIOC\w+ */
#include <linux/vhost.h>	/* VHOST_\w+ */
#include <linux/virtio_net.h>	/* virtio_net_hdr|(VHOST_NET|VIRTIO)_F_\w+ */
#include <linux/vm_sockets.h>	/* sockaddr_vm|SO_VM_\w+ */

enum { KSFT_PASS = 0, KSFT_FAIL = 1, KSFT_SKIP = 4 };

/* How long the kernel may take over what it owes. */
#ifndef PATIENCE_MS
#define PATIENCE_MS 3000
#endif

/* If a step on the way to the check goes wrong, there is no verdict. */
#define must(call) ({ long ret_ = (long)(call); if (ret_ == -1) err(KSFT_SKIP, "%s", #call); ret_; })

#define must_fail(call, error) \
	if ((call) != -1 || errno != error) errx(KSFT_SKIP, "no %s from %s", #error, #call)

#define or_errno(call) ({ long ret_ = (call); ret_ == -1 ? -errno : ret_; })

#define eventually(condition) \
	({ int ms = PATIENCE_MS; while (!(condition) && (ms -= 10) > 0) usleep(10000); ms > 0; })

#define await(condition) if (!eventually(condition)) errx(KSFT_SKIP, "never true: %s", #condition)

/* Let what is under way happen. */
#define settle() usleep(PATIENCE_MS * 100)

/* Run a command as root. After a fork(), a write to a sent page would go to a copy of it. */
static int status_of(const char *command)
{
	int status;

	if (!vfork())
		_exit(syscall(SYS_setuid, 0) ?: execl("/bin/sh", "sh", "-c", command, NULL));
	must(waitpid(-1, &status, 0));
	return WEXITSTATUS(status);
}

#define sh(command) if (status_of(command)) errx(KSFT_SKIP, "failed: %s", command)

#define enter_netns(name) must(setns(must(open("/run/netns/" name, O_RDONLY)), CLONE_NEWNET))

/* Whole pages, with a hole behind them. */
static char *map(size_t size)
{
	static char *next = (char *)0x1000000000;
	char *start = next;

	next += size + getpagesize();
	must(mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0));
	return start;
}

/* Bytes that count up from the first. */
static void fill(char *buffer, size_t size, int first)
{
	for (size_t i = 0; i < size; i++)
		buffer[i] = (first + i) % 211;
}

static void *inet4(const char *host, int port)
{
	struct sockaddr_in *address = calloc(1, sizeof(*address));

	*address = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(port) };
	inet_pton(AF_INET, host, &address->sin_addr);
	return address;
}

static void *inet6(const char *host, int port)
{
	struct sockaddr_in6 *address = calloc(1, sizeof(*address));

	*address = (struct sockaddr_in6){ .sin6_family = AF_INET6, .sin6_port = htons(port) };
	inet_pton(AF_INET6, host, &address->sin6_addr);
	return address;
}

#define set_option(fd, level, name, value) setsockopt(fd, level, name, &(int){ value }, sizeof(int))

static int option(int fd, int level, int name)
{
	int value = 0;

	must(getsockopt(fd, level, name, &value, &(socklen_t){ sizeof(value) }));
	return value;
}

static int meminfo(int fd, int field)
{
	int info[SK_MEMINFO_VARS];

	must(getsockopt(fd, SOL_SOCKET, SO_MEMINFO, info, &(socklen_t){ sizeof(info) }));
	return info[field];
}

static int revents(int fd, short events)
{
	struct pollfd watched = { .fd = fd, .events = events };

	must(poll(&watched, 1, 0));
	return watched.revents;
}

/* A control message with a value of some type, as the fields of a msghdr. */
#define CONTROL(level, name, type, ...) .msg_controllen = CMSG_SPACE(sizeof(type)), .msg_control = \
	&(struct { size_t len; int level_, name_; type value; }){ CMSG_LEN(sizeof(type)), level, name, __VA_ARGS__ }

static char scratch[1 << 20];

/* Read what has arrived. Return the byte at this offset of all that ever has, or -1. */
static int byte_received(int fd, size_t offset)
{
	static struct { unsigned char data[1 << 22]; size_t size; } streams[32];
	typeof(*streams) *got = &streams[fd % 32];
	ssize_t size;

	while ((size = recv(fd, got->data + got->size, sizeof(got->data) - got->size, MSG_DONTWAIT)) > 0)
		got->size += size;
	return offset < got->size ? got->data[offset] : -1;
}

/* What the error queue has said of an id: how often, in its nth message, and that message. */
struct completion { int times, nth; struct sock_extended_err ee; };

static struct completion completion(int fd, unsigned int id)
{
	static struct { int fd; struct sock_extended_err ee; } seen[1 << 16];
	static int count;
	struct completion found = {};
	long control[32];

	while (recvmsg(fd, &(struct msghdr){ .msg_control = control, .msg_controllen = sizeof(control) },
		       MSG_ERRQUEUE) >= 0) {
		memcpy(&seen[count].ee, CMSG_DATA((struct cmsghdr *)control), sizeof(found.ee));
		if (seen[count].ee.ee_origin == SO_EE_ORIGIN_ZEROCOPY)
			seen[count++].fd = fd;
	}
	for (int i = 0, nth = 0; i < count; nth += seen[i++].fd == fd)
		if (seen[i].fd == fd && seen[i].ee.ee_info <= id && id <= seen[i].ee.ee_data)
			found = (struct completion){ found.times + 1, nth, seen[i].ee };
	return found;
}

/* Pinned pages are charged to the real user, unless the process has CAP_IPC_LOCK. */
static void become_a_new_user(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct caps[2];

	must(setresuid(1000000 + getpid(), 0, 0));
	must(syscall(SYS_capget, &header, caps));
	caps[0].effective &= ~(1 << CAP_IPC_LOCK);
	must(syscall(SYS_capset, &header, caps));
}

#define limit_locked_memory(size) \
	must(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ size, RLIM_INFINITY }))

/* No file shows the user's charge. A send of one byte needs room for two more pages. */
static int locked_pages(void)
{
	int fd = must(socket(AF_INET, SOCK_DGRAM, 0)), pages = -3;

	must(set_option(fd, SOL_SOCKET, SO_ZEROCOPY, 1));
	do
		limit_locked_memory((++pages + 2) * getpagesize());
	while (sendto(fd, ".", 1, MSG_ZEROCOPY, inet4("127.0.0.1", 9), sizeof(struct sockaddr_in)) < 0 &&
	       pages < 1 << 15);
	limit_locked_memory(128 << 20);
	close(fd);
	return pages;
}

/* A system call in a thread of its own. */
struct call { long words[7], result; volatile int done; };

static void *make_call(void *argument)
{
	struct call *call = argument;
	long *w = call->words;

	call->result = or_errno(syscall(w[0], w[1], w[2], w[3], w[4], w[5], w[6]));
	call->done = 1;
	return NULL;
}

static struct call *start(struct call *call)
{
	pthread_create(&(pthread_t){ 0 }, NULL, make_call, call);
	return call;
}

/* From now on. */
static int kernel_log(void)
{
	int kmsg = must(open("/dev/kmsg", O_RDONLY | O_NONBLOCK));

	must(lseek(kmsg, 0, SEEK_END));
	return kmsg;
}

/* How many of its records have had this text. */
static int logged(int kmsg, const char *text)
{
	static int count;
	char record[8192];
	ssize_t size;

	while ((size = read(kmsg, record, sizeof(record))) > 0 || errno == EPIPE)
		count += size > 0 && memmem(record, size, text, strlen(text));
	return count;
}

/* Nothing is ever taken off its completion queue. */
struct uring { int fd; struct io_uring_params p; char *rings; struct io_uring_sqe *sqes; unsigned int tail; };

static struct uring *uring_setup(unsigned int flags)
{
	struct uring *ring = calloc(1, sizeof(*ring));
	int access = PROT_READ | PROT_WRITE;

	ring->p.flags = flags;
	ring->fd = must(syscall(SYS_io_uring_setup, 1024, &ring->p));
	ring->rings = (char *)must(mmap(NULL, ring->p.sq_off.array + 1024 * sizeof(int), access,
					MAP_SHARED, ring->fd, IORING_OFF_SQ_RING));
	ring->sqes = (void *)must(mmap(NULL, 1024 * sizeof(*ring->sqes), access,
				       MAP_SHARED, ring->fd, IORING_OFF_SQES));
	return ring;
}

static void prepare(struct uring *ring, struct io_uring_sqe sqe)
{
	((int *)(ring->rings + ring->p.sq_off.array))[ring->tail] = ring->tail;
	ring->sqes[ring->tail++] = sqe;
	*(int *)(ring->rings + ring->p.sq_off.tail) = ring->tail;
}

#define submit(ring) must(syscall(SYS_io_uring_enter, ring->fd, ring->tail, 0, 0, NULL, 0))

/* The CQEs of one request so far. `usage` is the result of its notification. */
struct cqes { int results, res, more, notifications, usage; };

static struct cqes cqes(struct uring *ring, __u64 user_data)
{
	struct io_uring_cqe *cqe = (void *)(ring->rings + ring->p.cq_off.cqes);
	int count = __atomic_load_n((int *)(ring->rings + ring->p.cq_off.tail), __ATOMIC_ACQUIRE);
	struct cqes found = {};

	for (; count--; cqe++)
		if (cqe->user_data == user_data && cqe->flags & IORING_CQE_F_NOTIF)
			found.notifications++, found.usage = cqe->res;
		else if (cqe->user_data == user_data)
			found.results++, found.res = cqe->res, found.more = !!(cqe->flags & IORING_CQE_F_MORE);
	return found;
}

static int open_tap(const char *node, const char *name, short flags, int header_size)
{
	struct ifreq request = { .ifr_flags = IFF_TAP | IFF_NO_PI | flags };
	int fd = must(open(node, O_RDWR | O_NONBLOCK));

	strcpy(request.ifr_name, name);
	must(ioctl(fd, TUNSETIFF, &request));
	must(ioctl(fd, TUNSETSNDBUF, &(int){ INT_MAX }));
	if (header_size)
		must(ioctl(fd, TUNSETVNETHDRSZ, &header_size));
	return fd;
}

/* A lost descriptor blocks the last close of /dev/vhost-net for good, so a child makes that. */
static void leave_closing_to_a_child(void)
{
	if (!fork())
		_exit(close(STDOUT_FILENO) + close(STDERR_FILENO) + sleep(1));
}

/* vhost-net's transmit queue. Its guest memory begins with the ring, at our own addresses. */
static struct vring *start_queue(int vhost, int backend, int kick, char *area, int size, __u64 features)
{
	struct vhost_memory *table = calloc(1, sizeof(*table) + sizeof(*table->regions));
	struct vring *ring = calloc(1, sizeof(*ring));

	vring_init(ring, size, area, 16);
	table->regions[table->nregions++] = (struct vhost_memory_region){ (long)area, 1 << 30, (long)area, 0 };
	atexit(leave_closing_to_a_child);
	must(ioctl(vhost, VHOST_SET_OWNER));
	must(ioctl(vhost, VHOST_SET_FEATURES, &features));
	must(ioctl(vhost, VHOST_SET_MEM_TABLE, table));
	must(ioctl(vhost, VHOST_SET_VRING_NUM, &(struct vhost_vring_state){ 1, size }));
	must(ioctl(vhost, VHOST_SET_VRING_ADDR, &(struct vhost_vring_addr){
		1, 0, (long)ring->desc, (long)ring->used, (long)ring->avail, 0 }));
	must(ioctl(vhost, VHOST_SET_VRING_KICK, &(struct vhost_vring_file){ 1, kick }));
	must(ioctl(vhost, VHOST_NET_SET_BACKEND, &(struct vhost_vring_file){ 1, backend }));
	settle();
	return ring;
}

static void ethernet(char *frame, const char *to, const char *from, int type)
{
	memcpy(frame, ether_aton(to), ETH_ALEN);
	memcpy(frame + ETH_ALEN, ether_aton(from), ETH_ALEN);
	memcpy(frame + 2 * ETH_ALEN, &(short){ htons(type) }, 2);
}

/* Make a frame available, and return its first descriptor. Each descriptor is used only once. */
static int post(struct vring *ring, int count, const struct iovec *pieces)
{
	int head = 0;

	while (ring->desc[head].addr)
		head++;
	for (int i = 0; i < count; i++)
		ring->desc[head + i] = (struct vring_desc){ (long)pieces[i].iov_base, pieces[i].iov_len,
							    i + 1 < count ? VRING_DESC_F_NEXT : 0, head + i + 1 };
	ring->avail->ring[ring->avail->idx] = head;
	__atomic_add_fetch(&ring->avail->idx, 1, __ATOMIC_RELEASE);
	return head;
}

static int times_returned(struct vring *ring, unsigned int head)
{
	int times = 0;

	for (int i = 0; i < __atomic_load_n(&ring->used->idx, __ATOMIC_ACQUIRE); i++)
		times += ring->used->ring[i % ring->num].id == head;
	return times;
}

/* What has left by a tap: how often the frame with this number in its source address, and how. */
struct arrival { int times, size; unsigned char data[1 << 16]; };

static struct arrival arrival(int tap, int number)
{
	static struct { struct virtio_net_hdr header; unsigned char data[1 << 16]; } frame;
	static struct arrival seen[256];
	ssize_t size;

	while ((size = read(tap, &frame, sizeof(frame))) > 0) {
		struct arrival *known = &seen[frame.data[7] == 0x5a ? frame.data[11] : 0];

		known->times++;
		known->size = size - sizeof(frame.header);
		memcpy(known->data, frame.data, known->size);
	}
	return seen[number % 256];
}
