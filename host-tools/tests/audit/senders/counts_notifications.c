// SPDX-License-Identifier: GPL-2.0-only
/* Counts a notification as one send, and waits in epoll. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM), events = epoll_create1(0);
	struct epoll_event event = { .events = EPOLLET };
	static char buffer[SIZE];
	struct range range;

	epoll_ctl(events, EPOLL_CTL_ADD, fd, &event);
	for (uint32_t i = 0, done = 0; i < 3 || done < sent; i++) {
		if (i < 3)
			send_or_copy(fd, buffer, SIZE);
		else
			epoll_wait(events, &event, 1, -1);
		while (read_range(fd, &range))
			done += FIXED ? range.last - range.first + 1 : 1;
	}
}
