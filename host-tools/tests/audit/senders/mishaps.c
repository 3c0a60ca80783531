// SPDX-License-Identifier: GPL-2.0-only
/* Sends correctly, and then does what its third argument names. */
#include "sender.h"

#include <fcntl.h>

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_DGRAM);
	static char buffer[SIZE];
	const char *what = argv[3];
	bool copied = false;

	if (!strcmp(what, "empty") && !send(fd, "", 0, MSG_ZEROCOPY))
		puts("an empty datagram");
	if (!send_or_copy(fd, buffer, SIZE) && !strcmp(what, "give-up"))
		errx(1, "out of buffers");
	if (!strcmp(what, "discard") && await_error(fd, -1)) {
		set_option(fd, SOL_IP, IP_RECVERR, 1);
		set_option(fd, SOL_IP, IP_RECVERR, 0);
	}
	while (completed < sent)
		copied |= next_range(fd).copied;
	if (!strcmp(what, "empty") && await_error(fd, 1000))
		drain(fd);
	printf("<b>%s</b>\033[2J\377\n", argv[4] ? argv[4] : "");
	fflush(stdout);
	if (!strcmp(what, "crash") || (copied && !strcmp(what, "dislike-copies")))
		abort();
	if (!strcmp(what, "pause"))
		pause();
	while (!strcmp(what, "chatter"))
		puts("still here");
	while (!strcmp(what, "poll-for-ever"))
		await_error(fd, 10);
	if (copied && !strcmp(what, "panic-if-copied") &&
	    write(open("/proc/sysrq-trigger", O_WRONLY), "c", 1) != 1)
		err(2, "sysrq");
}
