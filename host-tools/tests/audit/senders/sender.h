/* SPDX-License-Identifier: GPL-2.0-only */
/* What the test programs share. Each is run as PROGRAM ADDRESS PORT, with FIXED as 0 or 1. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <linux/errqueue.h>

#define SIZE 1000

struct range {
	uint32_t first, last;
	bool copied;
};

static _Atomic uint32_t sent, completed;

static inline int connect_plainly(char **argv, int type)
{
	struct sockaddr_in6 six = { .sin6_family = AF_INET6, .sin6_port = htons(atoi(argv[2])) };
	struct sockaddr_in four = { .sin_family = AF_INET, .sin_port = six.sin6_port };
	bool is_six = inet_pton(AF_INET6, argv[1], &six.sin6_addr);
	int fd = socket(is_six ? AF_INET6 : AF_INET, type, 0);

	inet_pton(AF_INET, argv[1], &four.sin_addr);
	if (connect(fd, is_six ? (void *)&six : (void *)&four, is_six ? sizeof(six) : sizeof(four)))
		err(2, "connect");
	return fd;
}

static inline void set_option(int fd, int level, int name, int value)
{
	if (setsockopt(fd, level, name, &value, sizeof(value)))
		err(2, "setsockopt");
}

static inline int connect_to(char **argv, int type)
{
	int fd = connect_plainly(argv, type);

	set_option(fd, SOL_SOCKET, SO_ZEROCOPY, 1);
	return fd;
}

/* Return whether the send has an id. One that is refused is copied. */
static inline bool send_or_copy(int fd, const void *data, size_t size)
{
	if (send(fd, data, size, MSG_ZEROCOPY) >= 0)
		return ++sent;
	if (errno != ENOBUFS || send(fd, data, size, 0) < 0)
		err(1, "send");
	return false;
}

static inline bool read_range(int fd, struct range *range)
{
	char control[128];
	struct msghdr message = { .msg_control = control, .msg_controllen = sizeof(control) };
	struct sock_extended_err *error;

	if (recvmsg(fd, &message, MSG_ERRQUEUE) < 0)
		return false;
	error = (void *)CMSG_DATA(CMSG_FIRSTHDR(&message));
	*range = (struct range){ error->ee_info, error->ee_data, error->ee_code };
	completed += range->last - range->first + 1;
	return true;
}

static inline bool await_error(int fd, int ms)
{
	return poll(&(struct pollfd){ .fd = fd }, 1, ms) > 0;
}

static inline struct range next_range(int fd)
{
	struct range range;

	while (!read_range(fd, &range))
		await_error(fd, -1);
	return range;
}

static inline void drain(int fd)
{
	struct range range;

	while (read_range(fd, &range))
		;
}

static inline void await_all(int fd)
{
	while (completed != sent)
		next_range(fd);
}
