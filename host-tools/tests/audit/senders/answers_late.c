// SPDX-License-Identifier: GPL-2.0-only
/* answers_late PORT: a receiver. */
#include "sender.h"

int main(int, char **argv)
{
	struct sockaddr_in own = { .sin_family = AF_INET, .sin_port = htons(atoi(argv[1])) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	char request[SIZE];

	if (bind(fd, (void *)&own, sizeof(own)) || listen(fd, 1))
		err(1, "bind");
	fd = accept(fd, NULL, NULL);
	recv(fd, request, SIZE, MSG_WAITALL);
	sleep(1);
	send(fd, "ok", 2, 0);
}
