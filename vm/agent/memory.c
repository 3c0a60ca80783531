// SPDX-License-Identifier: GPL-2.0-only
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/kernel-page-flags.h>
#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "agent.h"

#define PAGEMAP_PRESENT	(1ull << 63)
#define PAGEMAP_FRAME	((1ull << 55) - 1)

long native_fill(const long *args)
{
	memset((void *)args[0], args[1], args[2]);
	return 0;
}

static uint64_t flags_of(int page_flags, uint64_t frame)
{
	uint64_t flags = 0;

	return pread(page_flags, &flags, sizeof(flags), frame * sizeof(flags)) < 0 ? 0 : flags;
}

/* The per-CPU LRU batches hold references too. */
static void drain_lru_batches(void *any_memory)
{
	size_t page_size = getpagesize();

	madvise((void *)((uintptr_t)any_memory & -page_size), page_size, MADV_COLD);
}

/* A page waits in the batch of the CPU that touched it first. */
static void drain_lru_batches_of_each_cpu(void *any_memory)
{
	cpu_set_t allowed, one;

	if (sched_getaffinity(0, sizeof(allowed), &allowed))
		return;
	for (int cpu = 0;; cpu++) {
		CPU_ZERO(&one);
		CPU_SET(cpu, &one);
		if (sched_setaffinity(0, sizeof(one), &one))
			break;
		drain_lru_batches(any_memory);
	}
	sched_setaffinity(0, sizeof(allowed), &allowed);
}

/* A page that lost a reference too many is freed in silence, which clears its flags. */
static bool any_is_mapped_but_freed(int page_flags, uint64_t *entries, size_t count)
{
	const uint64_t in_use = 1 << KPF_ANON | 1 << KPF_UPTODATE | 1 << KPF_ZERO_PAGE;

	drain_lru_batches(entries);
	for (size_t i = 0; i < count; i++)
		if (entries[i] & PAGEMAP_PRESENT &&
		    !(flags_of(page_flags, entries[i] & PAGEMAP_FRAME) & in_use))
			return true;
	return false;
}

/* A freed page loses its anonymous mapping, and one that was reused is mapped again. */
static bool is_unmapped_but_alive(int page_flags, uint64_t frame)
{
	uint64_t flags = flags_of(page_flags, frame);

	return flags & (1 << KPF_ANON) && flags & (1 << KPF_SWAPBACKED) &&
	       !(flags & (1 << KPF_MMAP));
}

/*
 * Unmap args[1] bytes at args[0], and return how many of the pages the kernel
 * still refers to after waiting up to args[2] milliseconds for it to let go.
 * args[3] and args[4] are /proc/self/pagemap and /proc/kpageflags.
 * Fails with EUCLEAN if the kernel has freed a page that is still mapped.
 */
long native_unmap(const long *args)
{
	size_t page_size = getpagesize(), count = args[1] / page_size;
	uint64_t *entries = calloc(count, sizeof(*entries));
	long alive = 0, patience = args[2];

	if (!entries)
		return -ENOMEM;
	if (pread(args[3], entries, count * sizeof(*entries),
		  args[0] / page_size * sizeof(*entries)) < 0)
		alive = -errno;
	else if (any_is_mapped_but_freed(args[4], entries, count))
		alive = -EUCLEAN;
	if (munmap((void *)args[0], args[1]))
		alive = -errno;
	if (alive)
		count = 0;
	for (size_t i = 0; i < count; i++) {
		while (entries[i] & PAGEMAP_PRESENT &&
		       is_unmapped_but_alive(args[4], entries[i] & PAGEMAP_FRAME)) {
			if (patience-- <= 0) {
				alive++;
				break;
			}
			drain_lru_batches_of_each_cpu(entries);
			usleep(1000);
		}
	}
	free(entries);
	return alive;
}
