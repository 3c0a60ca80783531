// SPDX-License-Identifier: GPL-2.0-only
/* serves PORT: correct. Its socket inherits SO_ZEROCOPY from the listener. */
#include "sender.h"

int main(int, char **argv)
{
	struct sockaddr_in own = { .sin_family = AF_INET, .sin_port = htons(atoi(argv[1])) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	static char buffer[SIZE];

	set_option(fd, SOL_SOCKET, SO_ZEROCOPY, 1);
	set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	if (bind(fd, (void *)&own, sizeof(own)) || listen(fd, 1))
		err(1, "bind");
	fd = accept(fd, NULL, NULL);
	send_or_copy(fd, buffer, SIZE);
	await_all(fd);
}
