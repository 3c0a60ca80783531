/* SPDX-License-Identifier: GPL-2.0-only */
/* The wire format, mirrored by zcbed/guest/channel.py, and the agent's native calls. */
#ifndef ZCBED_AGENT_H
#define ZCBED_AGENT_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#include <linux/errqueue.h>

#define REQUEST_BACKGROUND	0x1	/* run in a new thread; reply first with its id */
#define REQUEST_COUNTED		0x2	/* the result is a number of further bytes to return */

#define TAG_STARTED		0x80000000u	/* marks that first reply */
#define RESULTS_KEPT		4096

/*
 * Copy in_size bytes, which follow, to address; make the call; return out_size
 * bytes from address + out_offset. Bit n of references says that args[n] is the
 * tag of an earlier request and stands for its result, so that a whole sequence
 * of calls takes one round trip.
 */
struct request {
	uint32_t tag;
	uint16_t worker;	/* the channel that native_fork() returned, or 0 */
	uint8_t flags;
	uint8_t references;
	int32_t number;		/* a system call, or minus one minus a native call's index */
	uint32_t in_size;
	uint32_t out_offset;
	uint32_t out_size;
	uint64_t address;
	long args[6];
};

struct reply {
	uint32_t tag;
	uint32_t size;
	int64_t result;		/* -errno on failure */
};

/* The control message of an error queue entry, for the host's ledger to judge. */
struct notification {
	int32_t level, type;
	struct sock_extended_err error;
};

/* Return false if the queue is empty. */
bool read_notification(int socket, struct notification *notification);

/* For the measured loops. */
uint64_t read_clock(clockid_t clock);
uint64_t context_switches(void);

/* Each returns a result or -errno. */
long make_call(long number, const long *args);
long native_fork(const long *args);
long native_spawn(const long *args);
long native_fill(const long *args);
long native_unmap(const long *args);
long native_flood(const long *args);
long native_relay(const long *args);
long native_accept_queued(const long *args);
long native_bench(const long *args);
long native_exchange(const long *args);
long native_stream(const long *args);
long native_i386_call(const long *args);
long native_partner(const long *args);
long native_race(const long *args);
long native_read_errors(const long *args);
long native_publish(const long *args);

/* Finish the boot, and return the port to the host. */
int open_host_port(void);

#endif
