// SPDX-License-Identifier: GPL-2.0-only
/* Waits for POLLERR among select()'s exceptions, where it never shows. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM);
	static char buffer[SIZE];
	fd_set set;

	send_or_copy(fd, buffer, SIZE);
	while (completed != sent) {
		FD_ZERO(&set);
		FD_SET(fd, &set);
		select(fd + 1, FIXED ? &set : NULL, NULL, FIXED ? NULL : &set, NULL);
		drain(fd);
	}
}
