// SPDX-License-Identifier: GPL-2.0-only
/*
 * io_uring's zerocopy sends. A program reads its CQ without telling anyone, so a notification may
 * have been read as soon as it is there.
 */
#include "watcher.h"

#include <stddef.h>
#include <sys/mman.h>

/* The ABI, since the host's headers may be older than the guest's kernel. */
#define SETUP_SQPOLL		(1u << 1)
#define SETUP_SQ_AFF		(1u << 2)
#define SETUP_SQE128		(1u << 10)
#define SETUP_CQE32		(1u << 11)
#define SETUP_NO_MMAP		(1u << 14)
#define SETUP_REGISTERED_ONLY	(1u << 15)
#define SETUP_NO_SQARRAY	(1u << 16)
#define SETUP_KNOWN		((1u << 18) - 1)
#define ENTER_REGISTERED_RING	(1u << 4)
#define SQE_FIXED_FILE		(1u << 0)
#define SQE_DRAIN		(1u << 1)
#define SQE_LINKS		(3u << 2)
#define SEND_REPORT_USAGE	(1u << 3)
#define SEND_VECTORIZED		(1u << 5)
#define CQE_MORE		(1u << 1)
#define CQE_NOTIF		(1u << 3)
#define SQ_NEED_WAKEUP		(1u << 0)
#define REGISTER_RESIZE_RINGS	33
#define OFFSET_OF_SQES		0x10000000

enum { NOP = 0, POLL_ADD = 6, SENDMSG = 9, RECVMSG = 10, SEND = 26, RECV = 27, SEND_ZC = 47,
       SENDMSG_ZC = 48 };

struct parameters {
	uint32_t sq_entries, cq_entries, flags, unused[7];
	struct {
		uint32_t head, tail, mask, entries, flags, dropped, array, unused;
		uint64_t memory;
	} sq;
	struct {
		uint32_t head, tail, mask, entries, overflow, cqes, unused[2];
		uint64_t memory;
	} cq;
};

struct sqe {
	uint8_t opcode, flags;
	uint16_t send_flags;
	int32_t fd;
	uint64_t offset, address;
	uint32_t size, message_flags;
	uint64_t user_data, unused, tag, padding;
};

struct cqe {
	uint64_t user_data;
	int32_t result;
	uint32_t flags;
};

/* Before 6.10, /proc/PID/mem cannot read a ring that the kernel allocated, so we map it too. */
struct area {
	char *ours;
	size_t size;
	uint64_t theirs;
};

struct ring {
	LIST_ENTRY(ring) link;
	struct process *process;
	ino_t inode;
	struct parameters setup;
	struct area queues, sqes;
	uint32_t sq_seen, cq_seen, cq_head;
	bool polled, sending, in_chain;
};

static LIST_HEAD(, ring) rings;

static void fetch(const struct ring *ring, const struct area *area, size_t at, void *data,
		  size_t size)
{
	if (area->ours)
		memcpy(data, area->ours + at, size);
	else if (!peek(ring->process, area->theirs + at, data, size))
		memset(data, 0, size);
}

static uint32_t word(const struct ring *ring, size_t at)
{
	uint32_t value;

	fetch(ring, &ring->queues, at, &value, sizeof(value));
	return value;
}

/*
 * A polling thread would take requests unseen. The program gets a ring without one, which says
 * that the thread sleeps, and so makes a call for each submission.
 */
enum next enter_ring_setup(struct thread *thread)
{
	uint64_t at = thread->args[1] + offsetof(struct parameters, flags);
	uint32_t flags = 0;

	peek(thread->process, at, &flags, sizeof(flags));
	thread->saved = flags;
	if (flags & SETUP_SQPOLL) {
		flags &= ~(SETUP_SQPOLL | SETUP_SQ_AFF);
		poke(thread->process, at, &flags, sizeof(flags));
	}
	return SEE_EXIT;
}

static void map_area(struct area *area, int fd, off_t offset, size_t size)
{
	area->size = size;
	area->ours = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
	if (area->ours == MAP_FAILED)
		err(1, "mapping the program's io_uring");
}

enum next leave_ring_setup(struct thread *thread, long result)
{
	uint32_t flags = thread->saved, asleep = SQ_NEED_WAKEUP;
	struct parameters setup;
	struct ring *ring;

	if (flags & SETUP_SQPOLL)
		poke(thread->process, thread->args[1] + offsetof(struct parameters, flags),
		     &flags, 4);
	if (result < 0 || !peek(thread->process, thread->args[1], &setup, sizeof(setup)))
		return RESUME;
	if (flags & ~SETUP_KNOWN) {
		cannot_follow("an io_uring with mixed entries, or with flags that are newer still");
		return RESUME;
	}
	ring = allocate(sizeof(*ring));
	*ring = (struct ring){ .process = thread->process, .setup = setup };
	ring->inode = flags & SETUP_REGISTERED_ONLY ? 0 : inode_of(thread, result);
	ring->polled = flags & SETUP_SQPOLL;
	if (flags & SETUP_NO_MMAP) {
		ring->queues.theirs = setup.cq.memory;
		ring->sqes.theirs = setup.sq.memory;
		if (ring->polled)
			poke(thread->process, setup.cq.memory + setup.sq.flags, &asleep, 4);
	} else {
		int fd = take_descriptor(thread->pidfd, result);

		map_area(&ring->queues, fd, 0, !(flags & SETUP_NO_SQARRAY) ?
			 setup.sq.array + 4 * setup.sq_entries :
			 setup.cq.cqes + (flags & SETUP_CQE32 ? 32 : 16) * setup.cq_entries);
		map_area(&ring->sqes, fd, OFFSET_OF_SQES,
			 (flags & SETUP_SQE128 ? 128 : 64) * setup.sq_entries);
		close(fd);
		if (ring->polled)
			memcpy(ring->queues.ours + setup.sq.flags, &asleep, 4);
	}
	LIST_INSERT_HEAD(&rings, ring, link);
	return RESUME;
}

enum next enter_ring_register(struct thread *thread)
{
	if ((uint8_t)thread->args[1] == REGISTER_RESIZE_RINGS)
		cannot_follow("an io_uring that is resized");
	return RESUME;
}

static void enter_result(struct send *send, const struct cqe *cqe)
{
	send->has_result = true;
	log_result(send, cqe->result, -1);
	if (!(cqe->flags & CQE_MORE))
		return end_send(send);
	limit_buffers(send, cqe->result > 0 ? cqe->result : 0);
	if (send->linked)
		watch_buffers(send);
}

/* Among requests with the same user_data, the oldest is as good a guess as the program's. */
static void enter_cqe(struct ring *ring, const struct cqe *cqe, uint32_t position)
{
	struct send *send;

	TAILQ_FOREACH(send, &pending, link) {
		if (send->ring != ring || send->posted)
			continue;
		if (cqe->flags & CQE_NOTIF && send->has_result && send->tag == cqe->user_data) {
			event("posted", "'send':%ld,'copied':%s", send->number,
			      !send->reports_usage ? "null" : cqe->result ? "true" : "false");
			send->posted = true;
			send->position = position;
			unwatch_buffers(send);
			return made_progress();
		}
		if (!(cqe->flags & CQE_NOTIF) && !send->has_result &&
		    send->user_data == cqe->user_data && (cqe->flags & CQE_MORE || cqe->result < 0))
			return enter_result(send, cqe);
	}
}

static void scan_ring(struct ring *ring)
{
	const struct parameters *setup = &ring->setup;
	uint32_t tail = word(ring, setup->cq.tail), head = word(ring, setup->cq.head);
	bool overrun = tail - ring->cq_seen > setup->cq_entries;

	if (tail == ring->cq_seen && head == ring->cq_head)
		return;
	while (!overrun && ring->cq_seen != tail) {
		size_t index = ring->cq_seen & (setup->cq_entries - 1);
		size_t stride = setup->flags & SETUP_CQE32 ? 32 : 16;
		struct cqe cqe;

		fetch(ring, &ring->queues, setup->cq.cqes + index * stride, &cqe, sizeof(cqe));
		enter_cqe(ring, &cqe, ring->cq_seen++);
	}
	ring->cq_seen = tail;
	ring->cq_head = head;
	for (struct send *send = TAILQ_FIRST(&pending), *next; send; send = next) {
		next = TAILQ_NEXT(send, link);
		if (send->ring != ring)
			continue;
		if (overrun && !send->posted)
			cannot_follow("a CQ that wraps around between two system calls");
		/* The entry at the head has been read if the program only peeks at its last one. */
		if (overrun || (send->posted && (int32_t)(head - send->position) >= 0)) {
			event("reaped", "'send':%ld", send->number);
			end_send(send);
		}
	}
}

void scan_rings(void)
{
	struct ring *ring;

	LIST_FOREACH(ring, &rings, link)
		scan_ring(ring);
}

static struct sqe sqe_at(const struct ring *ring, uint32_t position)
{
	const struct parameters *setup = &ring->setup;
	uint32_t index = position & (setup->sq_entries - 1);
	struct sqe sqe = { 0 };

	if (!(setup->flags & SETUP_NO_SQARRAY))
		index = word(ring, setup->sq.array + 4 * index);
	if (index < setup->sq_entries)
		fetch(ring, &ring->sqes, index * (setup->flags & SETUP_SQE128 ? 128 : 64), &sqe,
		      sizeof(sqe));
	return sqe;
}

static void enter_zerocopy(struct thread *thread, struct ring *ring, const struct sqe *sqe)
{
	struct iovec parts[MAX_PARTS] = { { (void *)sqe->address, sqe->size } };
	struct channel *channel = sqe->flags & SQE_FIXED_FILE ? NULL : get_channel(thread, sqe->fd);
	struct send *send;
	int count = 1;

	if (sqe->opcode == SENDMSG_ZC)
		count = read_message(thread->process, sqe->address, parts);
	else if (sqe->send_flags & SEND_VECTORIZED)
		count = read_vector(thread->process, sqe->address, sqe->size, parts);
	if (!thread->zerocopy) {
		thread->zerocopy = ring->sending = true;
		thread->site = call_site(thread);
		before_send(thread, total_size(parts, count), 1);
	}
	send = new_send(thread, channel, sqe->opcode == SEND_ZC ? "SEND_ZC" : "SENDMSG_ZC",
			total_size(parts, count));
	put_channel(channel);
	send->ring = ring;
	send->user_data = sqe->user_data;
	send->tag = sqe->tag ?: sqe->user_data;
	send->reports_usage = sqe->send_flags & SEND_REPORT_USAGE;
	/* The request before it may be the one that fills its buffer. */
	send->linked = ring->in_chain || sqe->flags & SQE_DRAIN;
	event("request", "'send':%ld,'user_data':%lu,'linked':%d", send->number, send->user_data,
	      send->linked);
	describe_buffers(send, parts, count);
	if (!send->linked)
		watch_buffers(send);
}

static void enter_sqe(struct thread *thread, struct ring *ring, const struct sqe *sqe)
{
	switch (sqe->opcode) {
	case SEND_ZC: case SENDMSG_ZC:
		enter_zerocopy(thread, ring, sqe);
		break;
	case SEND: case SENDMSG:
		if (sqe->message_flags & MSG_ZEROCOPY)
			cannot_follow("MSG_ZEROCOPY on an ordinary send through io_uring");
		break;
	case RECV: case RECVMSG:
		if (sqe->message_flags & MSG_ERRQUEUE)
			cannot_follow("a read of the error queue through io_uring");
		break;
	case NOP: case POLL_ADD:
		break;
	default:
		enter_timer(thread);
	}
	ring->in_chain = sqe->flags & SQE_LINKS;
}

enum next enter_ring(struct thread *thread)
{
	bool registered = thread->args[3] & ENTER_REGISTERED_RING;
	ino_t inode = registered ? 0 : inode_of(thread, thread->args[0]);
	struct ring *ring;

	thread->zerocopy = false;
	thread->saved = thread->args[1];
	scan_rings();
	LIST_FOREACH(ring, &rings, link) {
		uint32_t head, count;

		if (registered ? ring->process != thread->process : ring->inode != inode)
			continue;
		head = word(ring, ring->setup.sq.head);
		count = MIN(word(ring, ring->setup.sq.tail) - head, ring->setup.sq_entries);
		if (ring->polled)
			set_second_argument(thread, thread->args[1] = count);
		count = MIN(count, (uint32_t)thread->args[1]);
		/* After a malformed request, the kernel leaves the rest for the next call. */
		while ((int32_t)(head + count - ring->sq_seen) > 0) {
			struct sqe sqe = sqe_at(ring, ring->sq_seen++);

			enter_sqe(thread, ring, &sqe);
		}
		ring->in_chain = false;
	}
	log_known_changes();
	enter_wait(thread);
	return SEE_EXIT;
}

enum next leave_ring(struct thread *thread, long result)
{
	(void)result;
	if (thread->saved != thread->args[1])
		set_second_argument(thread, thread->saved);
	scan_rings();
	if (thread->zerocopy)
		after_send(thread);
	return RESUME;
}

/* With inode 0, whether any ring has sent. */
bool is_sending_ring(ino_t inode)
{
	struct ring *ring;

	LIST_FOREACH(ring, &rings, link)
		if (ring->sending && (!inode || ring->inode == inode))
			return true;
	return false;
}

static bool is_in_use(const struct ring *ring)
{
	struct thread *thread;
	char field[32];

	if (!ring->queues.ours)
		return ring->process->threads;
	if (!ring->sq_seen && ring->process->threads)
		return true;	/* it may not be mapped yet */
	snprintf(field, sizeof(field), " %lu ", ring->inode);
	LIST_FOREACH(thread, &threads, link)
		if (strstr(read_proc(thread->tid, "maps"), field))
			return true;
	return false;
}

/* Our mapping would keep a ring, and its files, open. Its sends stay pending for good. */
void drop_unused_rings(void)
{
	for (struct ring *ring = LIST_FIRST(&rings), *next; ring; ring = next) {
		next = LIST_NEXT(ring, link);
		if (is_in_use(ring))
			continue;
		LIST_REMOVE(ring, link);
		if (ring->queues.ours) {
			munmap(ring->queues.ours, ring->queues.size);
			munmap(ring->sqes.ours, ring->sqes.size);
		}
	}
}
