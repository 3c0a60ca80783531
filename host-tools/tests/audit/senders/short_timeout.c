// SPDX-License-Identifier: GPL-2.0-only
/* Takes the end of a timeout for a completion. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_DGRAM);
	static char buffer[SIZE];

	for (int i = 0; i < 2; i++) {
		send_or_copy(fd, memset(buffer, 'a' + i, SIZE), SIZE);
		do {
			await_error(fd, 50);
			drain(fd);
		} while (FIXED && completed != sent);
	}
	await_all(fd);
}
