// SPDX-License-Identifier: GPL-2.0-only
/* Reads a send's result, and not its notification. */
#include "ring.h"

int main(int, char **argv)
{
	static char buffer[SIZE];
	struct msghdr message = { .msg_iov = &(struct iovec){ buffer, SIZE }, .msg_iovlen = 1 };

	open_ring(0);
	queue(IORING_OP_SENDMSG_ZC, connect_plainly(argv, SOCK_DGRAM), &message, 1, 7);
	submit();
	if (next_cqe(false).flags & IORING_CQE_F_MORE && FIXED)
		next_cqe(false);
}
