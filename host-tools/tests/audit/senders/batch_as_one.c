// SPDX-License-Identifier: GPL-2.0-only
/* Counts one id for a sendmmsg(). */
#include "sender.h"

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_DGRAM);
	struct mmsghdr messages[4] = { 0 };
	static char slots[4][SIZE];
	struct iovec parts[4];

	for (int i = 0; i < 4; i++) {
		parts[i] = (struct iovec){ slots[i], SIZE };
		messages[i].msg_hdr = (struct msghdr){ .msg_iov = &parts[i], .msg_iovlen = 1 };
	}
	for (int round = 0; round < 4; round++) {
		int count = sendmmsg(fd, messages, 4, MSG_ZEROCOPY);

		sent += count < 0 ? 0 : FIXED ? count : 1;
		while (completed < sent)
			next_range(fd);
		memset(slots, 'a' + round, sizeof(slots));
	}
	drain(fd);
}
