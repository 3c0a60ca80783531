// SPDX-License-Identifier: GPL-2.0-only
/* Frees a buffer that is large enough for glibc to unmap it. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM);
	char *buffer = memset(malloc(200 * SIZE), 'a', 200 * SIZE);

	send_or_copy(fd, buffer + SIZE, SIZE);
	if (FIXED)
		await_all(fd);
	free(buffer);
	await_all(fd);
}
