// SPDX-License-Identifier: GPL-2.0-only
/* Takes a send's first CQE for its last. FLAGS are the ring's. */
#include "ring.h"

int main(int, char **argv)
{
	int fd = connect_plainly(argv, SOCK_STREAM), owed = 0;
	static char buffer[SIZE];

	open_ring(FLAGS);
	for (int i = 0; i < 3; i++) {
		struct io_uring_cqe cqe;

		queue(IORING_OP_SEND_ZC, fd, memset(buffer, 'a' + i, SIZE), SIZE, 0);
		submit();
		do {
			cqe = next_cqe(FLAGS);
			owed += !!(cqe.flags & IORING_CQE_F_MORE);
			owed -= !!(cqe.flags & IORING_CQE_F_NOTIF);
		} while (FIXED ? owed > 0 : !!(cqe.flags & IORING_CQE_F_NOTIF));
	}
	while (owed--)
		next_cqe(false);
}
