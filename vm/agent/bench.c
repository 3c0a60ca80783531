// SPDX-License-Identifier: GPL-2.0-only
/*
 * The measured loops of `zcbed bench`. Under QEMU's icount a nanosecond of the
 * guest's clock is one instruction, so the same code serves both meters.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <linux/perf_event.h>

#include "agent.h"

#define FIELDS		8
#define MAX_LOOPS	16
#define COUNTERS	2
#define PATIENCE_MS	10000
#define ZC_ELEMENTS	16

/* The layouts are mirrored by zcbed/bench/loop.py. */
enum shape { ONE_BUFFER, EIGHT_CALLS, EIGHT_IOVECS };
enum phase { SEND, PEER, READ, PHASES };

/* An IP packet that ends in a bare TCP header, for a peer that does not exist. */
struct ack {
	int32_t socket;
	uint32_t number;
	uint32_t sum;		/* of all that the checksum covers, but the number */
	uint32_t size;
	unsigned char packet[64];
};

/* Of the series zc-notification, which no installed header knows. */
struct zc_info {
	uint32_t count;
	struct {
		uint32_t lo, hi;
		uint8_t zerocopy;
	} elems[ZC_ELEMENTS];
};

struct zc_control {
	struct cmsghdr header;
	union {
		struct zc_info info;
		uint64_t address_and_size[2];
	};
};

struct loop {
	char *buffer;
	uint32_t (*costs)[PHASES];	/* for each message */
	struct notification *notifications;
	struct ack *ack;
	int32_t sender, receiver;	/* -1 if this loop has none */
	uint32_t size, count, shape, flags;
	uint32_t interval;		/* read notifications after so many messages */
	uint32_t blocking;		/* then idle time must not count */
	int32_t control_type;		/* if not 0, sendmsg() collects the notifications */
	uint32_t by_address;
	int32_t error_level, error_type;	/* to record them as the error queue would */
	int32_t counter_type, counter_ids[COUNTERS];	/* perf events, or type -1 */
	/* Results */
	int32_t error;
	uint64_t sent, notified, reported, busy, elapsed, switches;
	int64_t counters[COUNTERS];	/* -1 if there is no such counter */
};

static pthread_barrier_t starting_line;

uint64_t read_clock(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static uint32_t lap(const struct loop *loop, uint64_t *start)
{
	uint64_t before = *start;

	*start = read_clock(loop->blocking ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC_RAW);
	return *start - before;
}

static int whole(ssize_t result, size_t size)
{
	return result < 0 ? -errno : (size_t)result == size ? 0 : -EMSGSIZE;
}

static int send_message(struct loop *loop)
{
	int flags = loop->flags | (loop->blocking ? 0 : MSG_DONTWAIT), error = 0;
	size_t field = loop->size / FIELDS;
	struct iovec fields[FIELDS];
	struct msghdr message = { .msg_iov = fields, .msg_iovlen = FIELDS };

	if (loop->shape == ONE_BUFFER)
		return whole(send(loop->sender, loop->buffer, loop->size, flags), loop->size);
	for (int i = 0; i < FIELDS; i++)
		fields[i] = (struct iovec){ loop->buffer + i * field, field };
	if (loop->shape == EIGHT_IOVECS)
		return whole(sendmsg(loop->sender, &message, flags), loop->size);
	for (int i = 0; i < FIELDS && !error; i++)
		error = whole(send(loop->sender, fields[i].iov_base, field, flags), field);
	return error;
}

static int send_and_collect(struct loop *loop)
{
	struct zc_control control;
	struct zc_info addressed, *info = loop->by_address ? &addressed : &control.info;
	size_t size = loop->by_address ? sizeof(control.address_and_size) : sizeof(*info);
	struct iovec payload = { loop->buffer, loop->size };
	struct msghdr message = { .msg_iov = &payload, .msg_iovlen = 1, .msg_control = &control,
				  .msg_controllen = CMSG_LEN(size) };
	int flags = loop->flags | (loop->blocking ? 0 : MSG_DONTWAIT), error;

	control.header = (struct cmsghdr){ CMSG_LEN(size), SOL_SOCKET, loop->control_type };
	control.address_and_size[0] = (uintptr_t)&addressed;
	control.address_and_size[1] = sizeof(addressed);
	info->count = 0;
	error = whole(sendmsg(loop->sender, &message, flags), loop->size);
	for (uint32_t i = 0; i < info->count && loop->notified < loop->count; i++) {
		loop->notifications[loop->notified++] = (struct notification){
			loop->error_level, loop->error_type,
			{ .ee_origin = SO_EE_ORIGIN_ZEROCOPY, .ee_code = !info->elems[i].zerocopy,
			  .ee_info = info->elems[i].lo, .ee_data = info->elems[i].hi }
		};
		loop->reported += info->elems[i].hi - info->elems[i].lo + 1;
	}
	return error;
}

static int acknowledge(struct ack *ack, uint32_t bytes)
{
	unsigned char *tcp = ack->packet + ack->size - 20;
	uint32_t number, sum;
	uint16_t checksum;

	ack->number += bytes;
	sum = ack->sum + (ack->number >> 16) + (ack->number & 0xffff);
	sum = (sum >> 16) + (sum & 0xffff);
	checksum = htons(~(sum + (sum >> 16)));
	number = htonl(ack->number);
	memcpy(tcp + 8, &number, sizeof(number));
	memcpy(tcp + 16, &checksum, sizeof(checksum));
	return whole(send(ack->socket, ack->packet, ack->size, 0), ack->size);
}

static int receive_message(struct loop *loop)
{
	int flags = loop->blocking ? MSG_WAITALL : MSG_DONTWAIT;

	return whole(recv(loop->receiver, loop->buffer + loop->size, loop->size, flags), loop->size);
}

/* As an application does it: poll, then read until all is in or nothing is left. */
static bool collect(struct loop *loop, int patience_ms)
{
	struct pollfd sender = { .fd = loop->sender };
	uint64_t before = loop->notified;

	poll(&sender, 1, patience_ms);
	while (sender.revents && loop->reported < loop->sent && loop->notified < loop->count) {
		struct notification *next = &loop->notifications[loop->notified];

		if (!read_notification(loop->sender, next))
			break;
		loop->notified++;
		loop->reported += next->error.ee_data - next->error.ee_info + 1;
	}
	return loop->notified > before;
}

static int exchange(struct loop *loop)
{
	bool zerocopy = loop->flags & MSG_ZEROCOPY;
	uint64_t start = 0;
	int error = 0;

	lap(loop, &start);
	for (uint32_t i = 0; i < loop->count && !error; i++) {
		bool due = zerocopy && (i + 1) % loop->interval == 0;

		if (loop->sender >= 0) {
			error = due && loop->control_type ? send_and_collect(loop) : send_message(loop);
			loop->sent += !error;
		}
		loop->costs[i][SEND] = lap(loop, &start);
		if (!error && loop->ack)
			error = acknowledge(loop->ack, loop->size);
		if (!error && loop->receiver >= 0)
			error = receive_message(loop);
		loop->costs[i][PEER] = loop->ack || loop->receiver >= 0 ? lap(loop, &start) : 0;
		loop->costs[i][READ] = 0;
		if (due && !loop->control_type) {
			collect(loop, 0);
			loop->costs[i][READ] = lap(loop, &start);
		}
	}
	while (zerocopy && !error && loop->reported < loop->sent &&
	       collect(loop, loop->blocking ? PATIENCE_MS : 0))
		;
	return error;
}

static int open_counter(int type, int id)
{
	struct perf_event_attr event = { .type = type, .size = sizeof(event), .config = id };

	return type < 0 ? -1 : syscall(SYS_perf_event_open, &event, 0, -1, -1, 0);
}

uint64_t context_switches(void)
{
	struct rusage usage;

	getrusage(RUSAGE_THREAD, &usage);
	return usage.ru_nvcsw + usage.ru_nivcsw;
}

static void *run_loop(void *argument)
{
	struct loop *loop = argument;
	int counters[COUNTERS];

	pthread_barrier_wait(&starting_line);
	for (int i = 0; i < COUNTERS; i++)
		counters[i] = open_counter(loop->counter_type, loop->counter_ids[i]);
	loop->switches = -context_switches();
	loop->elapsed = -read_clock(CLOCK_MONOTONIC_RAW);
	loop->busy = -read_clock(CLOCK_THREAD_CPUTIME_ID);
	loop->error = exchange(loop);
	loop->busy += read_clock(CLOCK_THREAD_CPUTIME_ID);
	loop->elapsed += read_clock(CLOCK_MONOTONIC_RAW);
	loop->switches += context_switches();
	for (int i = 0; i < COUNTERS; i++) {
		if (read(counters[i], &loop->counters[i], sizeof(loop->counters[i])) < 0)
			loop->counters[i] = -1;
		close(counters[i]);
	}
	return NULL;
}

/* Run args[1] loops at once, each in a thread. args[0] is an array of pointers to them. */
long native_bench(const long *args)
{
	struct loop **loops = (void *)args[0];
	pthread_t threads[MAX_LOOPS];
	long count = args[1];

	if (count < 1 || count > MAX_LOOPS)
		return -EINVAL;
	pthread_barrier_init(&starting_line, NULL, count);
	for (long i = 0; i < count; i++) {
		errno = pthread_create(&threads[i], NULL, run_loop, loops[i]);
		if (errno)
			err(1, "pthread_create");
	}
	for (long i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	pthread_barrier_destroy(&starting_line);
	return 0;
}
