// SPDX-License-Identifier: GPL-2.0-only
/* Expects a completion for a send that was refused. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_DGRAM);
	static char buffer[SIZE];

	for (int i = 0; i < 3; i++)
		if (!send_or_copy(fd, buffer, SIZE) && !FIXED)
			sent++;
	await_all(fd);
}
