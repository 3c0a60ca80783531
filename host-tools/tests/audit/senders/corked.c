// SPDX-License-Identifier: GPL-2.0-only
/* Waits for a datagram that it has not finished. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_DGRAM);
	static char buffer[SIZE];

	sent += send(fd, buffer, SIZE, MSG_ZEROCOPY | MSG_MORE) > 0;
	if (FIXED)
		send(fd, "end", 3, 0);
	await_all(fd);
}
