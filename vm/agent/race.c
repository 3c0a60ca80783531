// SPDX-License-Identifier: GPL-2.0-only
/* Run two lists of calls at once, on two CPUs. The layouts are mirrored by zcbed/race/. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <semaphore.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "agent.h"
#include "marks.h"

#ifdef __x86_64__
#define MARK(mark) asm volatile("nopl %c0(%%rax)" :: "i"(MARK_BASE + (mark)) : "memory")
#else
#define MARK(mark) ((void)0)
#endif

#define VRING_USED_F_NO_NOTIFY 1

struct step {
	long number, args[6], result;
};

struct operation {
	uint64_t count, nanoseconds;
	struct step steps[];
};

static struct {
	sem_t start, finished;
	struct operation *operation;
	bool marked;
} partner;

static void __attribute__((constructor)) prepare_partner(void)
{
	sem_init(&partner.start, 0, 0);
	sem_init(&partner.finished, 0, 0);
}

static void take(sem_t *semaphore)
{
	while (sem_wait(semaphore))
		;
}

static void perform(struct operation *operation, bool marked)
{
	uint64_t start = read_clock(CLOCK_MONOTONIC);

	if (marked)
		MARK(MARK_BEGIN);
	for (struct step *step = operation->steps; step < operation->steps + operation->count; step++)
		step->result = make_call(step->number, step->args);
	if (marked)
		MARK(MARK_DONE);
	operation->nanoseconds = read_clock(CLOCK_MONOTONIC) - start;
}

/* In the background: perform the first operation of each race, until there is none. */
long native_partner(const long *args)
{
	(void)args;
	for (;;) {
		take(&partner.start);
		if (!partner.operation)
			return 0;
		perform(partner.operation, partner.marked);
		sem_post(&partner.finished);
	}
}

/* Have the partner perform args[0], and perform args[1]. With args[2], QEMU orders them. */
long native_race(const long *args)
{
	partner.operation = (void *)args[0];
	partner.marked = args[2];
	sem_post(&partner.start);
	if (!args[0])
		return 0;
	perform((void *)args[1], args[2]);
	take(&partner.finished);
	if (args[2])
		MARK(MARK_END);
	return 0;
}

struct reader {
	char *buffers;		/* that of id n is at n * stride, for ids below known */
	uint32_t stride, known;
	int32_t socket, epoll;	/* without an epoll instance, -1 */
	uint32_t awaited, patience_ms, room, poison;
};

static bool await_error(const struct reader *reader)
{
	struct pollfd socket = { .fd = reader->socket };
	struct epoll_event event;

	if (reader->epoll < 0)
		return poll(&socket, 1, reader->patience_ms) > 0;
	return epoll_wait(reader->epoll, &event, 1, reader->patience_ms) > 0;
}

/* Overwrite the buffers that an entry frees, and return for how many events it stands. */
static uint32_t reuse_buffers(const struct reader *reader, const struct sock_extended_err *error)
{
	if (error->ee_origin != SO_EE_ORIGIN_ZEROCOPY)
		return 1;
	for (uint32_t id = error->ee_info; id <= error->ee_data && id < reader->known; id++)
		memset(reader->buffers + id * reader->stride, reader->poison, reader->stride);
	return error->ee_data - error->ee_info + 1;
}

/*
 * Read an error queue into args[1] as the struct reader at args[0] says, and
 * return the number of entries. If it awaits any, sleep before each read.
 */
long native_read_errors(const long *args)
{
	const struct reader *reader = (void *)args[0];
	struct notification *records = (void *)args[1];
	uint32_t count = 0, seen = 0;

	for (uint32_t reads = 0; reads < reader->room; reads++) {
		if (reader->awaited && (seen >= reader->awaited || !await_error(reader)))
			break;
		if (read_notification(reader->socket, &records[count]))
			seen += reuse_buffers(reader, &records[count++].error);
		else if (!reader->awaited)
			break;
	}
	return count;
}

/*
 * Add args[1] to the available index at args[0]. Kick args[3] if the device asks for it at args[2],
 * which is its event index if args[4] is set, and otherwise its flags.
 */
long native_publish(const long *args)
{
	uint16_t old = __atomic_fetch_add((uint16_t *)args[0], args[1], __ATOMIC_SEQ_CST);
	uint16_t wish = __atomic_load_n((uint16_t *)args[2], __ATOMIC_SEQ_CST);
	uint64_t one = 1;

	if (args[4] ? (uint16_t)(wish - old) >= args[1] : wish & VRING_USED_F_NO_NOTIFY)
		return 0;
	return write(args[3], &one, sizeof(one)) < 0 ? -errno : 0;
}
