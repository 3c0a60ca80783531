// SPDX-License-Identifier: GPL-2.0-only
/* sender ADDRESS PORT: has the mistake that docs/scenarios.md finds. -DFIXED mends it. */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include <linux/errqueue.h>

static unsigned int sent, completed;

static void await_completions(int fd)
{
	while (completed != sent) {
		char control[128];
		struct msghdr msg = { .msg_control = control, .msg_controllen = sizeof(control) };
		struct sock_extended_err *range;

		poll(&(struct pollfd){ .fd = fd }, 1, -1);
		if (recvmsg(fd, &msg, MSG_ERRQUEUE) < 0)
			err(1, "recvmsg");
		range = (void *)CMSG_DATA(CMSG_FIRSTHDR(&msg));
		completed += range->ee_data - range->ee_info + 1;
	}
}

static void send_record(int fd, const char *record, size_t size)
{
	if (send(fd, record, size, MSG_ZEROCOPY) >= 0)
		sent++;
	else if (errno != ENOBUFS || send(fd, record, size, 0) < 0)
		err(1, "send");
}

int main(int argc, char **argv)
{
	struct sockaddr_in peer = { .sin_family = AF_INET };
	int fd = socket(AF_INET, SOCK_DGRAM, 0), on = 1;
	static char record[1000];

	if (argc != 3 || !inet_aton(argv[1], &peer.sin_addr))
		errx(2, "usage: sender ADDRESS PORT");
	peer.sin_port = htons(atoi(argv[2]));
	if (setsockopt(fd, SOL_SOCKET, SO_ZEROCOPY, &on, sizeof(on)) ||
	    connect(fd, (void *)&peer, sizeof(peer)))
		err(1, "socket");
	for (int number = 1; number <= 4; number++) {
		sprintf(record, "%d is the number of this record", number);
		send_record(fd, record, sizeof(record));
#ifdef FIXED
		await_completions(fd);
#endif
	}
	await_completions(fd);
	return 0;
}
