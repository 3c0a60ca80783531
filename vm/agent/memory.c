// SPDX-License-Identifier: GPL-2.0-only
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/kernel-page-flags.h>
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

/* A freed page loses its anonymous mapping, and one that was reused is mapped again. */
static bool is_unmapped_but_alive(int page_flags, uint64_t frame)
{
	uint64_t flags = 0;

	if (pread(page_flags, &flags, sizeof(flags), frame * sizeof(flags)) < 0)
		return false;
	return flags & (1 << KPF_ANON) && flags & (1 << KPF_SWAPBACKED) &&
	       !(flags & (1 << KPF_MMAP));
}

/*
 * Unmap args[1] bytes at args[0], and return how many of the pages the kernel
 * still refers to after waiting up to args[2] milliseconds for it to let go.
 * args[3] and args[4] are /proc/self/pagemap and /proc/kpageflags.
 */
long native_unmap(const long *args)
{
	size_t page_size = getpagesize(), count = args[1] / page_size;
	uint64_t *entries = calloc(count, sizeof(*entries));
	long alive = 0, patience = args[2];

	if (!entries)
		return -ENOMEM;
	if (pread(args[3], entries, count * sizeof(*entries),
		  args[0] / page_size * sizeof(*entries)) < 0 ||
	    munmap((void *)args[0], args[1])) {
		alive = -errno;
		count = 0;
	}
	for (size_t i = 0; i < count; i++) {
		while (entries[i] & PAGEMAP_PRESENT &&
		       is_unmapped_but_alive(args[4], entries[i] & PAGEMAP_FRAME)) {
			if (patience-- <= 0) {
				alive++;
				break;
			}
			/* Drains the per-CPU LRU batches, which hold references too. */
			madvise((void *)((uintptr_t)entries & -page_size), page_size, MADV_COLD);
			usleep(1000);
		}
	}
	free(entries);
	return alive;
}
