/* SPDX-License-Identifier: GPL-2.0-only */
/* The agent speaks to vm/qemu/hold.c through no-ops: `nopl MARK_BASE + mark(%rax)`. */
#ifndef ZCBED_MARKS_H
#define ZCBED_MARKS_H

#define MARK_BASE 0x7a636200

enum mark {
	MARK_BEGIN,	/* this CPU's operation follows */
	MARK_DONE,	/* until the thread sleeps, it only does the agent's own business */
	MARK_END,	/* both operations have returned */
};

#endif
