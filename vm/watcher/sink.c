// SPDX-License-Identifier: GPL-2.0-only
/* Take whatever comes to a port, over TCP and UDP, and answer nothing. */
#include "watcher.h"

#include <netinet/in.h>
#include <sys/epoll.h>

static int events;

static int watched(int fd)
{
	struct epoll_event wanted = { .events = EPOLLIN, .data.fd = fd };

	epoll_ctl(events, EPOLL_CTL_ADD, fd, &wanted);
	return fd;
}

static int bound(int type)
{
	/* With the wildcard address, its start also serves as a sockaddr_in. */
	struct sockaddr_in6 any = { .sin6_family = AF_INET6,
				    .sin6_port = htons(number_option("port")) };
	int fd = socket(AF_INET6, type | SOCK_NONBLOCK, 0), on = 1;

	if (fd < 0)
		fd = socket(any.sin6_family = AF_INET, type | SOCK_NONBLOCK, 0);
	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
	if (bind(fd, (void *)&any, sizeof(any)) || (type == SOCK_STREAM && listen(fd, SOMAXCONN)))
		err(1, "the sink's port");
	return watched(fd);
}

int sink(void)
{
	struct epoll_event ready;
	int datagrams, listener;

	events = epoll_create1(0);
	datagrams = bound(SOCK_DGRAM);
	listener = bound(SOCK_STREAM);
	for (;;) {
		ssize_t got;

		if (epoll_wait(events, &ready, 1, -1) < 1)
			continue;
		if (ready.data.fd == listener) {
			watched(accept4(listener, NULL, NULL, SOCK_NONBLOCK));
			continue;
		}
		got = recv(ready.data.fd, NULL, ready.data.fd == datagrams ? 0 : 1 << 30,
			   MSG_TRUNC);
		if (ready.data.fd != datagrams && (!got || (got < 0 && errno != EAGAIN)))
			close(ready.data.fd);
	}
}
