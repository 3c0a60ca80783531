// SPDX-License-Identifier: GPL-2.0-only
/* Keep a copy of what each pending send was given, and log where the original departs from it. */
#include "watcher.h"

#define COPIES_LIMIT	(256ul << 20)
#define EXCERPT		24
/* Memory is compared, and given up, in blocks that lie within a page of any size. */
#define BLOCK		4096ul

/* Sends of the same bytes from the same place share one. */
struct copy {
	LIST_ENTRY(copy) link;
	const struct process *process;
	uint64_t address;
	size_t size;
	int users;
	char *bytes;
	bool *gone;		/* for each block, whether the page that was sent has gone */
	bool changed;
	size_t change_offset, excerpt_size;
	char excerpt[EXCERPT];
};

struct piece {
	struct iovec part;
	struct copy *copy;
};

static LIST_HEAD(, copy) copies;
static size_t copied_bytes;

int read_vector(const struct process *process, uint64_t address, size_t count, struct iovec *parts)
{
	if (count > MAX_PARTS || !peek(process, address, parts, count * sizeof(*parts)))
		return 0;
	return count;
}

int read_message(const struct process *process, uint64_t address, struct iovec *parts)
{
	struct msghdr header;

	if (!peek(process, address, &header, sizeof(header)))
		return 0;
	return read_vector(process, (uint64_t)header.msg_iov, header.msg_iovlen, parts);
}

size_t total_size(const struct iovec *parts, int count)
{
	size_t size = 0;

	while (count--)
		size += parts[count].iov_len;
	return size;
}

static size_t blocks_of(const struct copy *copy)
{
	return (copy->address % BLOCK + copy->size + BLOCK - 1) / BLOCK;
}

static bool overlaps(const struct copy *copy, uint64_t address, size_t size)
{
	return copy->address - address < size || address - copy->address < copy->size;
}

static void compare(struct copy *copy)
{
	char now[BLOCK];

	for (size_t offset = 0, block = 0, size; offset < copy->size; offset += size, block++) {
		const char *then = copy->bytes + offset;
		size_t at = 0;

		size = MIN(BLOCK - (copy->address + offset) % BLOCK, copy->size - offset);
		if (!copy->gone[block])
			copy->gone[block] = !peek(copy->process, copy->address + offset, now, size);
		if (copy->gone[block] || !memcmp(now, then, size))
			continue;
		while (now[at] == then[at])
			at++;
		copy->changed = true;
		copy->change_offset = offset + at;
		copy->excerpt_size = MIN(EXCERPT, copy->size - copy->change_offset);
		if (!peek(copy->process, copy->address + offset + at, copy->excerpt,
			  copy->excerpt_size))
			copy->excerpt_size = MIN(EXCERPT, size - at);
		return;
	}
}

static void put_copy(struct copy *copy)
{
	if (copy && !--copy->users) {
		LIST_REMOVE(copy, link);
		copied_bytes -= copy->size;
		free(copy->bytes);
		free(copy->gone);
		free(copy);
	}
}

/* The caller has just checked this range, so a copy that is whole and unchanged is current. */
static struct copy *get_copy(const struct process *process, uint64_t address, size_t size)
{
	struct copy *copy;

	LIST_FOREACH(copy, &copies, link) {
		if (copy->process == process && copy->address == address && copy->size == size &&
		    !copy->changed && !memchr(copy->gone, true, blocks_of(copy))) {
			copy->users++;
			return copy;
		}
	}
	if (size > COPIES_LIMIT - copied_bytes) {
		cannot_follow("more than 256 MiB of pending sends");
		return NULL;
	}
	copy = allocate(sizeof(*copy));
	*copy = (struct copy){ .process = process, .address = address, .size = size, .users = 1 };
	copy->bytes = allocate(size);
	copy->gone = allocate(blocks_of(copy));
	if (!peek(process, address, copy->bytes, size))
		memset(copy->gone, true, blocks_of(copy));
	copied_bytes += size;
	LIST_INSERT_HEAD(&copies, copy, link);
	return copy;
}

void describe_buffers(struct send *send, const struct iovec *parts, int count)
{
	send->pieces = allocate(count * sizeof(*send->pieces));
	for (int i = 0; i < count; i++)
		if (parts[i].iov_len)
			send->pieces[send->count++].part = parts[i];
}

/* What a partial send did not take is the program's own. */
void limit_buffers(struct send *send, size_t size)
{
	for (struct piece *piece = send->pieces; piece < send->pieces + send->count; piece++) {
		piece->part.iov_len = MIN(piece->part.iov_len, size);
		size -= piece->part.iov_len;
	}
}

static void log_changes(struct send *send)
{
	size_t offset = 0;

	for (struct piece *piece = send->pieces; piece < send->pieces + send->count; piece++) {
		const struct copy *copy = piece->copy;

		if (copy && copy->changed && copy->change_offset < piece->part.iov_len) {
			size_t at = copy->change_offset;
			size_t size = MIN(copy->excerpt_size, piece->part.iov_len - at);

			event("change", "'send':%ld,'offset':%zu,'old':'%s','new':'%s'",
			      send->number, offset + at, hex(copy->bytes + at, size),
			      hex(copy->excerpt, size));
			return unwatch_buffers(send);
		}
		offset += piece->part.iov_len;
	}
}

/* A notification that is in a ring only now may have come, and been read, before the change. */
static void log_all_changes(void)
{
	struct send *send;

	scan_rings();
	TAILQ_FOREACH(send, &pending, link)
		log_changes(send);
}

static bool compare_range(const struct process *process, uint64_t address, size_t size,
			  size_t budget)
{
	bool changed = false;
	struct copy *copy;

	LIST_FOREACH(copy, &copies, link) {
		if ((process && copy->process != process) || !overlaps(copy, address, size))
			continue;
		if (!copy->changed && budget) {
			compare(copy);
			budget -= MIN(budget, copy->size);
		}
		changed |= copy->changed;
	}
	return changed;
}

/* Of one process or of all, the newest first, until `budget` bytes have been compared. */
void check_range(const struct process *process, uint64_t address, size_t size, size_t budget)
{
	if (compare_range(process, address, size, budget))
		log_all_changes();
}

void check_buffers(struct send *send)
{
	for (struct piece *piece = send->pieces; piece < send->pieces + send->count; piece++)
		if (piece->copy && !piece->copy->changed)
			compare(piece->copy);
	log_changes(send);
}

/* A change that this finds in an earlier send's buffer is left to log_known_changes(). */
void watch_buffers(struct send *send)
{
	for (struct piece *piece = send->pieces; piece < send->pieces + send->count; piece++) {
		uint64_t address = (uint64_t)piece->part.iov_base;

		if (piece->part.iov_len) {
			compare_range(send->process, address, piece->part.iov_len, SIZE_MAX);
			piece->copy = get_copy(send->process, address, piece->part.iov_len);
		}
	}
}

void unwatch_buffers(struct send *send)
{
	for (struct piece *piece = send->pieces; piece < send->pieces + send->count; piece++) {
		put_copy(piece->copy);
		piece->copy = NULL;
	}
}

void forget_range(const struct process *process, uint64_t address, size_t size)
{
	struct copy *copy;

	size += -size % getpagesize();
	LIST_FOREACH(copy, &copies, link) {
		if (copy->process != process || !overlaps(copy, address, size))
			continue;
		for (size_t block = 0; block < blocks_of(copy); block++)
			copy->gone[block] |=
				(copy->address / BLOCK + block) * BLOCK - address < size;
	}
}
