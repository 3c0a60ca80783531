// SPDX-License-Identifier: GPL-2.0-only
/* Takes POLLERR, which any earlier send may have raised, for the end of the last one. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM);
	static char buffer[4 * SIZE];

	for (int i = 0; i < 3; i++) {
		memset(buffer, 'a' + i, sizeof(buffer));
		if (send_or_copy(fd, buffer, sizeof(buffer)))
			await_error(fd, -1);
		if (FIXED)
			await_all(fd);
	}
	await_all(fd);
}
