// SPDX-License-Identifier: GPL-2.0-only
/* A system call as a 32-bit program makes it. All that it points to must lie below 4 GiB. */
#include <errno.h>

#include "agent.h"

/* args[0] is the number on i386, and up to four arguments follow. */
long native_i386_call(const long *args __attribute__((unused)))
{
	int result = -ENOSYS;

#ifdef __x86_64__
	asm volatile("int $0x80"
		     : "=a"(result)
		     : "a"(args[0]), "b"(args[1]), "c"(args[2]), "d"(args[3]), "S"(args[4])
		     : "r8", "r9", "r10", "r11", "cc", "memory");
#endif
	return result;
}
