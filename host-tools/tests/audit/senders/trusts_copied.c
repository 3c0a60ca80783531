// SPDX-License-Identifier: GPL-2.0-only
/* After one copied send, takes every later buffer to be free at once. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM);
	static char buffer[SIZE];
	bool copies = false;

	for (int i = 0; i < 3; i++)
		if (send_or_copy(fd, memset(buffer, 'a' + i, SIZE), SIZE) && (FIXED || !copies))
			copies = next_range(fd).copied;
	await_all(fd);
}
