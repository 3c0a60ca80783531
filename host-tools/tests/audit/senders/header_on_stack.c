// SPDX-License-Identifier: GPL-2.0-only
/* One part of a message is in a frame that has returned. */
#include "sender.h"

static __attribute__((noinline)) void send_framed(int fd, int number)
{
	static char body[SIZE];
	char header[16] = "";
	struct iovec parts[] = { { body, sizeof(body) }, { header, sizeof(header) } };

	snprintf(header, sizeof(header), "frame %d", number);
	sent += sendmsg(fd, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 2 },
			MSG_ZEROCOPY) > 0;
	if (FIXED)
		await_all(fd);
}

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_DGRAM);

	for (int i = 0; i < 3; i++)
		send_framed(fd, i);
	await_all(fd);
}
