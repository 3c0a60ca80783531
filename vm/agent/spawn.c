// SPDX-License-Identifier: GPL-2.0-only
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent.h"

/* Run args[0] (an argv) as root, with args[1..3] as its standard streams. Return its pid. */
long native_spawn(const long *args)
{
	char *const *argv = (char *const *)args[0];
	volatile int error = 0;
	pid_t pid = vfork();

	if (!pid) {
		/* Not libc's wrapper, which would change every thread of the agent. */
		syscall(SYS_setresuid, 0, 0, 0);
		signal(SIGPIPE, SIG_DFL);
		dup2(args[1], STDIN_FILENO);
		dup2(args[2], STDOUT_FILENO);
		dup2(args[3], STDERR_FILENO);
		execvp(argv[0], argv);
		error = errno;
		_exit(127);
	}
	if (pid < 0)
		return -errno;
	return error ? -error : pid;
}
