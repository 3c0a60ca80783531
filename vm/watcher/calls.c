// SPDX-License-Identifier: GPL-2.0-only
/* The system calls at which the program stops. */
#include "watcher.h"

#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>

/* The kernel keeps the pages of a send, so what is mapped there next is another buffer. */
static enum next enter_unmap(struct thread *thread)
{
	check_range(thread->process, thread->args[0], thread->args[1], SIZE_MAX);
	scan_rings();
	forget_range(thread->process, thread->args[0], thread->args[1]);
	return thread->nr == SYS_munmap ? SEE_EXIT : RESUME;
}

static enum next leave_unmap(struct thread *thread, long result)
{
	(void)thread, (void)result;
	drop_unused_rings();
	return RESUME;
}

static enum next enter_map(struct thread *thread)
{
	if (thread->args[2] & PROT_EXEC) {
		free(thread->process->code);
		thread->process->code = NULL;
	}
	return enter_unmap(thread);
}

static enum next enter_remap(struct thread *thread)
{
	check_range(thread->process, thread->args[0], thread->args[1], SIZE_MAX);
	if (thread->args[3] & MREMAP_FIXED)
		forget_range(thread->process, thread->args[4], thread->args[2]);
	return SEE_EXIT;
}

static enum next leave_remap(struct thread *thread, long result)
{
	size_t kept = (uint64_t)result == thread->args[0] ? thread->args[2] : 0;

	if (result >= 0 && kept < thread->args[1])
		forget_range(thread->process, thread->args[0] + kept, thread->args[1] - kept);
	return RESUME;
}

static enum next enter_advice(struct thread *thread)
{
	int advice = thread->args[2];

	if (advice == MADV_DONTNEED || advice == MADV_FREE || advice == MADV_REMOVE)
		return enter_unmap(thread);
	return RESUME;
}

/* For a call that does not say which pages it takes away. A check forgets those that are gone. */
static enum next enter_shrink(struct thread *thread)
{
	check_all(thread->process);
	return SEE_EXIT;
}

static enum next leave_shrink(struct thread *thread, long result)
{
	(void)result;
	check_all(thread->process);
	return RESUME;
}

#define ALWAYS(name, enter, leave)		{ SYS_##name, enter, leave, 0, 0 }
#define WITH(name, index, mask, enter, leave)	{ SYS_##name, enter, leave, index, mask }
#define WAIT(name)				ALWAYS(name, enter_wait, NULL)
#define TIMER(name)				ALWAYS(name, enter_timer, NULL)

static const struct call calls[] = {
	ALWAYS(sendto, enter_send, leave_send),
	ALWAYS(sendmsg, enter_send, leave_send),
	ALWAYS(sendmmsg, enter_send, leave_send),
	WITH(recvfrom, 3, MSG_ERRQUEUE, enter_receive, leave_receive),
	WITH(recvmsg, 2, MSG_ERRQUEUE, enter_receive, leave_receive),
	WITH(recvmmsg, 3, MSG_ERRQUEUE, enter_receive, leave_receive),
	ALWAYS(io_uring_setup, enter_ring_setup, leave_ring_setup),
	ALWAYS(io_uring_enter, enter_ring, leave_ring),
	ALWAYS(io_uring_register, enter_ring_register, NULL),
	ALWAYS(munmap, enter_unmap, leave_unmap),
	WITH(mmap, 3, MAP_FIXED, enter_map, NULL),
	ALWAYS(mremap, enter_remap, leave_remap),
	ALWAYS(madvise, enter_advice, NULL),
	ALWAYS(brk, enter_shrink, leave_shrink),
	ALWAYS(shmdt, enter_shrink, leave_shrink),
	ALWAYS(execve, enter_shrink, leave_shrink),
	WAIT(ppoll), WAIT(pselect6), WAIT(epoll_pwait), WAIT(epoll_pwait2),
	WAIT(nanosleep), WAIT(clock_nanosleep), WAIT(sched_yield),
	TIMER(setitimer), TIMER(timer_settime), TIMER(timerfd_settime), TIMER(io_submit),
#ifdef __x86_64__
	WAIT(poll), WAIT(select), WAIT(epoll_wait), TIMER(alarm),
#endif
};

const struct call *find_call(const struct thread *thread)
{
	for (const struct call *call = calls; call < calls + COUNT(calls); call++)
		if (call->nr == thread->nr &&
		    (!call->mask || thread->args[call->flags_index] & call->mask))
			return call;
	return NULL;
}

#define LOAD(offset)		((struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset))
#define SKIP_UNLESS(test, k, n)	((struct sock_filter)BPF_JUMP(BPF_JMP | test | BPF_K, k, 0, n))
#define RETURN(what)		((struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_##what))

void filter_calls(void)
{
	struct sock_filter code[5 * COUNT(calls) + 6], *next = code;
	struct sock_fprog program = { .filter = code };

	*next++ = LOAD(offsetof(struct seccomp_data, arch));
	*next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K,
					       __AUDIT_ARCH_64BIT, 1, 0);
	*next++ = RETURN(TRACE);
	*next++ = LOAD(offsetof(struct seccomp_data, nr));
	for (const struct call *call = calls; call < calls + COUNT(calls); call++) {
		*next++ = SKIP_UNLESS(BPF_JEQ, call->nr, call->mask ? 4 : 1);
		if (call->mask) {
			*next++ = LOAD(offsetof(struct seccomp_data, args) + 8 * call->flags_index);
			*next++ = SKIP_UNLESS(BPF_JSET, call->mask, 1);
		}
		*next++ = RETURN(TRACE);
		if (call->mask)
			*next++ = RETURN(ALLOW);
	}
	*next++ = RETURN(ALLOW);
	program.len = next - code;
	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
		err(127, "seccomp");
}
