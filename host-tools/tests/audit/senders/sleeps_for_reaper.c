// SPDX-License-Identifier: GPL-2.0-only
/* Sleeps, where it should wait for the thread that reads the completions. */
#include "sender.h"

static int fd;

static void *reap(void *)
{
	for (;;)
		next_range(fd);
	return NULL;
}

int main(int, char **argv)
{
	static char buffer[SIZE];
	pthread_t reaper;

	fd = connect_to(argv, SOCK_DGRAM);
	pthread_create(&reaper, NULL, reap, NULL);
	for (int i = 0; i < 3; i++) {
		send_or_copy(fd, memset(buffer, 'a' + i, SIZE), SIZE);
		do
			usleep(20000);
		while (FIXED && completed != sent);
	}
	while (completed != sent)
		usleep(1000);
}
