// SPDX-License-Identifier: GPL-2.0-only
/* Takes an id's completion for that of all before it. TYPE is the socket's. */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, TYPE);
	static char slots[4][SIZE];

	for (int i = 0; i < 4; i++)
		send_or_copy(fd, memset(slots[sent], 'a' + i, SIZE), SIZE);
	while (completed != sent) {
		struct range range = next_range(fd);

		for (uint32_t id = FIXED ? range.first : 0; id <= range.last; id++)
			memset(slots[id], 'X', SIZE);
	}
}
