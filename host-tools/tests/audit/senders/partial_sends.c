// SPDX-License-Identifier: GPL-2.0-only
/* Counts one id for a buffer that takes several calls. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM);
	static char buffer[200 * SIZE];

	set_option(fd, SOL_SOCKET, SO_SNDBUF, 16 * SIZE);
	memset(buffer, 'a', sizeof(buffer));
	for (size_t done = 0; done < sizeof(buffer);) {
		ssize_t taken = send(fd, buffer + done, sizeof(buffer) - done,
				     MSG_ZEROCOPY | MSG_DONTWAIT);

		if (taken > 0) {
			sent += FIXED || !done;
			done += taken;
			/* What the call did not take is still ours. */
			memset(buffer + done, 'b' + done % 7, sizeof(buffer) - done);
		} else if (errno == EAGAIN) {
			poll(&(struct pollfd){ .fd = fd, .events = POLLOUT }, 1, -1);
			drain(fd);
		}
	}
	while (completed < sent)
		next_range(fd);
	memset(buffer, 'X', sizeof(buffer));
}
