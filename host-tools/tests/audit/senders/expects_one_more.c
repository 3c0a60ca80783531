// SPDX-License-Identifier: GPL-2.0-only
/* Takes ids to start at 1, and fails when the last does not come. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM);
	static char buffer[SIZE];

	for (int i = 0; i < 2; i++)
		send_or_copy(fd, buffer, SIZE);
	while (completed != sent + !FIXED) {
		if (!await_error(fd, 1000))
			errx(1, "a completion is lost");
		drain(fd);
	}
}
