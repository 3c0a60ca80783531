// SPDX-License-Identifier: GPL-2.0-only
/* Find the virtio-serial port to the host. There is no udev to name it. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "agent.h"

#define PORT_NAME "zcbed.agent\n"

static int try_open(void)
{
	glob_t names;
	int port = -1;

	if (glob("/sys/class/virtio-ports/*/name", 0, NULL, &names))
		return -1;
	for (size_t i = 0; i < names.gl_pathc && port < 0; i++) {
		int fd = open(names.gl_pathv[i], O_RDONLY);
		char name[64] = "", device[64];

		if (read(fd, name, sizeof(name) - 1) > 0 && !strcmp(name, PORT_NAME)) {
			snprintf(device, sizeof(device), "/dev/%s",
				 basename(dirname(names.gl_pathv[i])));
			port = open(device, O_RDWR | O_CLOEXEC);
		}
		close(fd);
	}
	globfree(&names);
	return port;
}

/* The device announces the port, its name and the host's presence one after another. */
int open_host_port(void)
{
	struct pollfd port = { .fd = -1, .events = POLLOUT };

	for (int attempt = 0; attempt < 3000; attempt++) {
		if (port.fd < 0)
			port.fd = try_open();
		if (poll(&port, 1, 0) == 1 && port.revents == POLLOUT)
			return port.fd;
		usleep(10000);
	}
	errx(1, "no virtio-serial port to the host");
}
