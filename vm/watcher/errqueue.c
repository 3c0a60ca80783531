// SPDX-License-Identifier: GPL-2.0-only
/* Reads of the error queue: the program's, and ours after its end. */
#include "watcher.h"

#include <netinet/in.h>
#include <sys/ioctl.h>

#include <linux/errqueue.h>
#include <linux/sockios.h>

#define CONTROL_SIZE	1024
#define STANDSTILL_MS	200
#define OWED_MS		10000

/* Return the control message with the extended error, if that is there in full. */
static struct cmsghdr *find_report(struct msghdr *message)
{
	for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part))
		if (part->cmsg_len >= CMSG_LEN(sizeof(struct sock_extended_err)) &&
		    ((part->cmsg_level == SOL_IP && part->cmsg_type == IP_RECVERR) ||
		     (part->cmsg_level == SOL_IPV6 && part->cmsg_type == IPV6_RECVERR)))
			return part;
	return NULL;
}

static struct cmsghdr *their_report(const struct thread *thread, int index)
{
	static uint64_t control[CONTROL_SIZE / 8];
	struct msghdr message;

	if (thread->nr == SYS_recvfrom ||
	    !peek(thread->process, thread->args[1] + index * sizeof(struct mmsghdr), &message,
		  sizeof(message)))
		return NULL;
	message.msg_controllen = MIN(message.msg_controllen, sizeof(control));
	if (!peek(thread->process, (uint64_t)message.msg_control, control, message.msg_controllen))
		return NULL;
	message.msg_control = control;
	return find_report(&message);
}

static const struct sock_extended_err *range_in(struct cmsghdr *report)
{
	const struct sock_extended_err *error = report ? (void *)CMSG_DATA(report) : NULL;

	return error && error->ee_origin == SO_EE_ORIGIN_ZEROCOPY ? error : NULL;
}

static void complete(struct channel *channel, uint32_t first, uint32_t last)
{
	for (struct send *send = TAILQ_FIRST(&pending), *next; send; send = next) {
		next = TAILQ_NEXT(send, link);
		if (send->channel == channel && !send->ring && send->id - first <= last - first) {
			check_buffers(send);
			end_send(send);
		}
	}
}

static void enter_report(struct channel *channel, struct cmsghdr *report, bool by_program)
{
	const struct sock_extended_err *range = range_in(report);

	if (range) {
		event("notification", "'socket':%lu,'level':%d,'type':%d,'data':'%s','read':%d",
		      channel->inode, report->cmsg_level, report->cmsg_type,
		      hex(range, sizeof(*range)), by_program);
		complete(channel, range->ee_info, range->ee_data);
	} else if (!report && channel->pending) {
		/* With one send pending, a program needs no ids to know what has completed. */
		bool plain = channel->pending == 1 && !channel->garbled;

		event("garbled", "'socket':%lu,'harmless':%d", channel->inode, plain);
		channel->garbled = !plain;
		if (plain)
			complete(channel, 0, UINT32_MAX);
	}
}

enum next enter_receive(struct thread *thread)
{
	(void)thread;
	return SEE_EXIT;
}

enum next leave_receive(struct thread *thread, long result)
{
	struct channel *channel = find_channel(inode_of(thread, thread->args[0]));
	int count = result < 0 ? 0 : thread->nr == SYS_recvmmsg ? result : 1;

	if (!channel || !count) {
		looked(thread, channel && sends_zerocopy(channel->inode));
		return RESUME;
	}
	/* The send may have completed before its thread has stopped to tell us of it. */
	for (int i = 0; i < count && channel->sender; i++) {
		const struct sock_extended_err *range = range_in(their_report(thread, i));

		if (range && range->ee_data >= channel->next_id)
			return PARK;
	}
	for (int i = 0; i < count; i++)
		enter_report(channel, their_report(thread, i), true);
	made_progress();
	return RESUME;
}

static void read_leftovers(struct channel *channel)
{
	uint64_t control[CONTROL_SIZE / 8];
	struct msghdr message = { .msg_control = control };

	do {
		message.msg_controllen = sizeof(control);
		if (recvmsg(channel->fd, &message, MSG_ERRQUEUE) < 0)
			return;
		enter_report(channel, find_report(&message), false);
	} while (channel->fd >= 0);
}

static bool is_owed(const struct channel *channel)
{
	struct send *send;

	TAILQ_FOREACH(send, &pending, link)
		if (send->channel == channel && !send->ring)
			return channel->fd >= 0 && !channel->garbled;
	return false;
}

/* After the program's end, see whether the kernel delivers what the program has not read. */
void close_channels(void)
{
	struct channel *channel;

	open_gate();
	LIST_FOREACH(channel, &channels, link) {
		int unsent = -1, still_ms = 0;

		while (is_owed(channel) && still_ms < (unsent ? STANDSTILL_MS : OWED_MS)) {
			int before = unsent;

			barrier();
			unsent = queued(channel, SIOCOUTQ);
			read_leftovers(channel);
			still_ms = unsent == before ? still_ms + 10 : 0;
			if (still_ms)
				usleep(10000);
		}
		if (is_owed(channel))
			event("owed", "'socket':%lu,'unsent':%d", channel->inode, unsent);
		close(channel->fd);
	}
	barrier();
}
