// SPDX-License-Identifier: GPL-2.0-only
/* Correct. Sends from eight buffers for a second, as fast as they come back. */
#include "sender.h"

#include <time.h>

#define SLOTS 8

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM);
	static char slots[SLOTS][16 * SIZE];
	bool busy[SLOTS] = { 0 };

	for (double end = now() + 1; now() < end;) {
		int slot = sent % SLOTS;

		while (busy[slot])
			for (struct range ids = next_range(fd); ids.first <= ids.last; ids.first++)
				busy[ids.first % SLOTS] = false;
		memset(slots[slot], sent, sizeof(*slots));
		busy[slot] = send_or_copy(fd, slots[slot], sizeof(*slots));
	}
	await_all(fd);
}
