// SPDX-License-Identifier: GPL-2.0-only
/* Forgets MSG_ERRQUEUE, and blocks. With ASKS it then expects an answer. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM);
	static char buffer[SIZE];

	if (send_or_copy(fd, buffer, SIZE) && await_error(fd, -1))
		recv(fd, &(char){ 0 }, 1, FIXED ? MSG_ERRQUEUE : 0);
#ifdef ASKS
	return recv(fd, buffer, SIZE, 0) != 2;
#endif
}
