// SPDX-License-Identifier: GPL-2.0-only
/* Sets SO_ZEROCOPY on only one of its two sockets. */
#include "sender.h"

int main(int, char **argv)
{
	int first = connect_to(argv, SOCK_STREAM);
	int second = (FIXED ? connect_to : connect_plainly)(argv, SOCK_STREAM);
	static char buffer[SIZE];

	send_or_copy(first, buffer, SIZE);
	await_all(first);
	send_or_copy(second, buffer, SIZE);
	await_all(second);
}
