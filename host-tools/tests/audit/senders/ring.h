/* SPDX-License-Identifier: GPL-2.0-only */
/* io_uring without a library. */
#include "sender.h"

#include <sys/syscall.h>

#include <linux/io_uring.h>

#define ENTRIES 16
#define WORD(offset) (*(_Atomic uint32_t *)(queues + (offset)))

static struct io_uring_params ring;
static struct io_uring_sqe *sqes;
static char *queues;
static int ring_fd;
static uint32_t tail;

static inline void open_ring(uint32_t flags)
{
	ring.flags = flags;
	ring_fd = syscall(SYS_io_uring_setup, ENTRIES, &ring);
	if (ring_fd < 0)
		err(2, "io_uring_setup");
	queues = mmap(NULL, ring.sq_off.array + 4 * ENTRIES, PROT_READ | PROT_WRITE, MAP_SHARED,
		      ring_fd, IORING_OFF_SQ_RING);
	sqes = mmap(NULL, ENTRIES * sizeof(*sqes), PROT_READ | PROT_WRITE, MAP_SHARED, ring_fd,
		    IORING_OFF_SQES);
}

static inline struct io_uring_sqe *queue(int opcode, int fd, void *data, size_t size, uint64_t tag)
{
	uint32_t index = tail++ % ENTRIES;

	WORD(ring.sq_off.array + 4 * index) = index;
	sqes[index] = (struct io_uring_sqe){
		.opcode = opcode, .fd = fd, .addr = (uintptr_t)data, .len = size, .user_data = tag,
	};
	return &sqes[index];
}

static inline void submit(void)
{
	uint32_t count = tail - WORD(ring.sq_off.tail);

	WORD(ring.sq_off.tail) = tail;
	if (!(ring.flags & IORING_SETUP_SQPOLL))
		syscall(SYS_io_uring_enter, ring_fd, count, 0, 0, NULL, 0);
	else if (WORD(ring.sq_off.flags) & IORING_SQ_NEED_WAKEUP)
		syscall(SYS_io_uring_enter, ring_fd, 0, 0, IORING_ENTER_SQ_WAKEUP, NULL, 0);
}

static inline struct io_uring_cqe next_cqe(bool spin)
{
	struct io_uring_cqe cqe, *cqes = (void *)(queues + ring.cq_off.cqes);

	while (WORD(ring.cq_off.head) == WORD(ring.cq_off.tail))
		if (!spin)
			syscall(SYS_io_uring_enter, ring_fd, 0, 1, IORING_ENTER_GETEVENTS, NULL, 0);
	cqe = cqes[WORD(ring.cq_off.head) % ring.cq_entries];
	WORD(ring.cq_off.head)++;
	return cqe;
}
