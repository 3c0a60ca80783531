// SPDX-License-Identifier: GPL-2.0-only
/* The user-space half of the paths that have one. Each loop ends when its stop fd is readable. */
#include <endian.h>
#include <errno.h>
#include <linux/netfilter.h>
#include <linux/netfilter/nfnetlink_queue.h>
#include <linux/netlink.h>
#include <poll.h>
#include <stdbool.h>
#include <unistd.h>

#include "agent.h"

#define PACKET_SIZE (1 << 17)

static bool await_input(int fd, int stop)
{
	struct pollfd watched[] = { { .fd = fd, .events = POLLIN }, { .fd = stop, .events = POLLIN } };

	while (poll(watched, 2, -1) < 0)
		;
	return !watched[1].revents;
}

/* relay(from, to, stop): pass frames from one tap to another. */
long native_relay(const long *args)
{
	char frame[PACKET_SIZE];

	while (await_input(args[0], args[2])) {
		ssize_t size = read(args[0], frame, sizeof(frame));

		/* EIO: the other tap is not up yet. */
		if (size < 0 || (write(args[1], frame, size) < 0 && errno != EIO))
			return -errno;
	}
	return 0;
}

/* accept_queued(socket, stop): accept each packet of netfilter queue 0. */
long native_accept_queued(const long *args)
{
	struct {
		struct nlmsghdr netlink;
		struct nfgenmsg netfilter;
		struct nlattr attribute;
		struct nfqnl_msg_verdict_hdr body;
	} verdict = {
		.netlink = {
			.nlmsg_len = sizeof(verdict),
			.nlmsg_type = NFNL_SUBSYS_QUEUE << 8 | NFQNL_MSG_VERDICT,
			.nlmsg_flags = NLM_F_REQUEST,
		},
		.attribute = { NLA_HDRLEN + sizeof(verdict.body), NFQA_VERDICT_HDR },
		.body.verdict = htobe32(NF_ACCEPT),
	};
	struct {
		struct nlmsghdr netlink;
		struct nfgenmsg netfilter;
		struct nlattr attribute;
		struct nfqnl_msg_packet_hdr body;	/* always the first attribute */
		char rest[PACKET_SIZE];
	} packet;

	while (await_input(args[0], args[1])) {
		if (read(args[0], &packet, sizeof(packet)) < 0)
			return -errno;
		verdict.body.id = packet.body.packet_id;
		if (write(args[0], &verdict, sizeof(verdict)) < 0)
			return -errno;
	}
	return 0;
}
