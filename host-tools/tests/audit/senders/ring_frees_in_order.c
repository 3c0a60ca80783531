// SPDX-License-Identifier: GPL-2.0-only
/* Frees the oldest buffer for each notification, whichever it names. */
#include "ring.h"

int main(int, char **argv)
{
	int fd = connect_plainly(argv, SOCK_STREAM);
	static char slots[4][SIZE];

	open_ring(0);
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	for (int i = 0; i < 4; i++)
		queue(IORING_OP_SEND_ZC, fd, memset(slots[i], 'a' + i, SIZE), SIZE, i);
	submit();
	for (int freed = 0; freed < 4;) {
		struct io_uring_cqe cqe = next_cqe(false);

		if (!(cqe.flags & IORING_CQE_F_MORE)) {
			memset(slots[FIXED ? (int)cqe.user_data : freed], 'X', SIZE);
			freed++;
		}
	}
}
