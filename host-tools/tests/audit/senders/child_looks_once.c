// SPDX-License-Identifier: GPL-2.0-only
/* A child reads what has come, and exits. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM);
	static char buffer[SIZE];

	if (!fork()) {
		send_or_copy(fd, buffer, SIZE);
		usleep(20000);
		(FIXED ? await_all : drain)(fd);
		_exit(0);
	}
	wait(NULL);
}
