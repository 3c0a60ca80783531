// SPDX-License-Identifier: GPL-2.0-only
/*
 * Send as an application would: from a pool of buffers, each reused as soon as
 * its completion has been read. The host's ledger judges the notifications.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>

#include "agent.h"

#define SLOTS 64

/* The layouts are mirrored by zcbed/zerocopy/flood.py. */
struct flood {
	char *pool;		/* SLOTS buffers of size bytes */
	int32_t sender, receiver;
	uint32_t size, count, first_id, patience_ms;
	/* Results */
	uint64_t sent, received_bytes, wrong_bytes;
};

struct progress {
	struct flood *flood;
	struct notification *records;
	uint32_t recorded;
	bool busy[SLOTS];
};

/* Differs between any two sends that share a slot or follow each other. */
static unsigned char content_of(uint64_t send)
{
	return send % 199;
}

static long send_while_slots_are_free(struct progress *progress)
{
	struct flood *flood = progress->flood;

	/* Staying close to the receiver keeps datagrams from being dropped. */
	while (flood->sent < flood->count && !progress->busy[flood->sent % SLOTS] &&
	       flood->sent - flood->received_bytes / flood->size < SLOTS) {
		char *buffer = flood->pool + flood->sent % SLOTS * flood->size;
		ssize_t taken;

		memset(buffer, content_of(flood->sent), flood->size);
		taken = send(flood->sender, buffer, flood->size, MSG_ZEROCOPY | MSG_DONTWAIT);
		if (taken != flood->size)
			return taken < 0 ? -errno : -EMSGSIZE;
		progress->busy[flood->sent++ % SLOTS] = true;
	}
	return 0;
}

bool read_notification(int socket, struct notification *notification)
{
	struct cmsghdr control[8] = {};
	struct msghdr message = { .msg_control = control, .msg_controllen = sizeof(control) };

	if (recvmsg(socket, &message, MSG_ERRQUEUE) < 0)
		return false;
	notification->level = control->cmsg_level;
	notification->type = control->cmsg_type;
	memcpy(&notification->error, control + 1, sizeof(notification->error));
	return true;
}

static void read_notifications(struct progress *progress)
{
	struct flood *flood = progress->flood;

	while (progress->recorded < flood->count) {
		struct notification *record = &progress->records[progress->recorded];
		uint32_t first, length;

		if (!read_notification(flood->sender, record))
			return;
		progress->recorded++;

		first = record->error.ee_info - flood->first_id;
		length = record->error.ee_data - record->error.ee_info + 1;
		for (uint32_t i = 0; i < length && i < SLOTS; i++)
			progress->busy[(first + i) % SLOTS] = false;
	}
}

static void receive(struct flood *flood)
{
	static unsigned char data[65536];
	ssize_t size;

	while ((size = recv(flood->receiver, data, sizeof(data), MSG_DONTWAIT)) > 0) {
		for (ssize_t done = 0; done < size;) {
			unsigned char expected = content_of(flood->received_bytes / flood->size);
			ssize_t part = flood->size - flood->received_bytes % flood->size;

			if (part > size - done)
				part = size - done;
			if (data[done] != expected || memcmp(data + done, data + done + 1, part - 1))
				flood->wrong_bytes += part;
			done += part;
			flood->received_bytes += part;
		}
	}
}

static bool finished(const struct progress *progress)
{
	const struct flood *flood = progress->flood;

	return flood->received_bytes >= (uint64_t)flood->count * flood->size &&
	       !memchr(progress->busy, true, SLOTS);
}

/* args[0] is a struct flood. Return the size of the records written to args[1]. */
long native_flood(const long *args)
{
	struct progress progress = { .flood = (void *)args[0], .records = (void *)args[1] };
	struct flood *flood = progress.flood;
	struct pollfd sockets[] = { { .fd = flood->sender }, { flood->receiver, POLLIN, 0 } };

	while (!finished(&progress)) {
		long error = send_while_slots_are_free(&progress);
		uint64_t before = flood->received_bytes + progress.recorded;

		if (error)
			return error;
		poll(sockets, 2, flood->patience_ms);
		read_notifications(&progress);
		receive(flood);
		if (flood->received_bytes + progress.recorded == before)
			break;
	}
	return progress.recorded * sizeof(struct notification);
}
