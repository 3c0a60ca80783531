// SPDX-License-Identifier: GPL-2.0-only
/* The program's memory, descriptors, registers and call sites. */
#include "watcher.h"

#include <elf.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/user.h>

#ifdef __x86_64__
#define FRAME(r)		(r).rip, (r).rsp, (r).rbp, 0
#define SECOND_ARGUMENT(r)	(r).rsi
#define RESULT(r)		(r).rax
#define CALL(r)			(r).orig_rax
#define REWIND(r, thread)	((r).rip -= 2, (r).rax = (thread)->nr)
#else
#define FRAME(r)		(r).pc, (r).sp, (r).regs[29], (r).regs[30]
#define SECOND_ARGUMENT(r)	(r).regs[1]
#define RESULT(r)		(r).regs[0]
#define CALL(r)			(r).regs[8]
#define REWIND(r, thread)	((r).pc -= 4, (r).regs[0] = (thread)->args[0])
#endif

#define STACK_WORDS	1024
#define MAX_SITES	2000
#define PIDFD_OF_THREAD	O_EXCL	/* since 6.9 */

bool peek(const struct process *process, uint64_t address, void *data, size_t size)
{
	return pread(process->memory, data, size, address) == (ssize_t)size;
}

void poke(const struct process *process, uint64_t address, const void *data, size_t size)
{
	if (pwrite(process->memory, data, size, address) != (ssize_t)size)
		cannot_follow("a call whose arguments cannot be written to");
}

/* The text is empty if the thread is gone, and valid until the next call. */
char *read_proc(int tid, const char *name)
{
	static char *text;
	static size_t room;
	size_t size = 0;
	char path[64];
	ssize_t got;
	int fd;

	snprintf(path, sizeof(path), "/proc/%d/%s", tid, name);
	fd = open(path, O_RDONLY);
	do {
		if (room - size < 4096 && !(text = realloc(text, room += 65536)))
			err(1, "realloc");
		got = read(fd, text + size, room - size - 1);
		size += got > 0 ? got : 0;
	} while (got > 0);
	close(fd);
	text[size] = 0;
	return text;
}

int open_thread(int pid, int tid)
{
	int pidfd = syscall(SYS_pidfd_open, tid, PIDFD_OF_THREAD);

	return pidfd < 0 ? syscall(SYS_pidfd_open, pid, 0) : pidfd;
}

int take_descriptor(int pidfd, int fd)
{
	return syscall(SYS_pidfd_getfd, pidfd, fd, 0);
}

ino_t inode_of(const struct thread *thread, int fd)
{
	struct stat status;
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/fd/%d", thread->tid, fd);
	return stat(path, &status) ? 0 : status.st_ino;
}

static bool transfer_registers(int request, int tid, struct user_regs_struct *registers)
{
	struct iovec set = { registers, sizeof(*registers) };

	return !ptrace(request, tid, NT_PRSTATUS, &set);
}

void set_second_argument(const struct thread *thread, uint64_t value)
{
	struct user_regs_struct registers;

	if (transfer_registers(PTRACE_GETREGSET, thread->tid, &registers)) {
		SECOND_ARGUMENT(registers) = value;
		transfer_registers(PTRACE_SETREGSET, thread->tid, &registers);
	}
}

static bool ignores(const struct thread *thread, int signal)
{
	const char *masks = strstr(read_proc(thread->tid, "status"), "\nSigIgn:");
	uint64_t ignored, caught, bit = 1ul << (signal - 1);

	if (!masks || sscanf(masks, " SigIgn: %lx SigCgt: %lx", &ignored, &caught) != 2)
		return false;
	return ignored & bit ||
	       (!(caught & bit) && (signal == SIGCHLD || signal == SIGURG || signal == SIGWINCH));
}

/* Only under ptrace does a signal that is ignored make epoll_wait() fail with EINTR. */
void hide_signal(const struct thread *thread, int signal)
{
	struct user_regs_struct registers;

	if (transfer_registers(PTRACE_GETREGSET, thread->tid, &registers) &&
	    (long)CALL(registers) == thread->nr && (long)RESULT(registers) == -EINTR &&
	    ignores(thread, signal)) {
		REWIND(registers, thread);
		transfer_registers(PTRACE_SETREGSET, thread->tid, &registers);
	}
}

static void find_code(struct process *process, int tid)
{
	char *maps = read_proc(tid, "maps"), *line, *end;

	end = process->code = allocate(strlen(maps));
	free(process->code_ranges);
	process->code_ranges = allocate(strlen(maps));	/* a line is longer than a range */
	process->code_count = 0;
	while ((line = strsep(&maps, "\n")) && *line) {
		char *rest;
		uint64_t start = strtoull(line, &rest, 16), stop = strtoull(rest + 1, &rest, 16);

		if (rest[3] == 'x') {
			process->code_ranges[process->code_count++] =
				(struct iovec){ (void *)start, stop - start };
			end = stpcpy(stpcpy(end, line), "\n");
		}
	}
}

static bool is_code(const struct process *process, uint64_t address)
{
	for (int i = 0; i < process->code_count; i++)
		if (address - (uint64_t)process->code_ranges[i].iov_base <
		    process->code_ranges[i].iov_len)
			return true;
	return false;
}

/*
 * Number the place where a stopped thread is; 0 is an unknown one. The host unwinds the stack.
 * Two stacks are one site if they have the same code addresses in the same slots.
 */
int call_site(const struct thread *thread)
{
	static uint64_t keys[MAX_SITES], stack[STACK_WORDS];
	static int sites;
	struct user_regs_struct registers = { 0 };
	bool stopped = transfer_registers(PTRACE_GETREGSET, thread->tid, &registers);
	struct { uint64_t pc, sp, fp, lr; } frame = { FRAME(registers) };
	struct process *process = thread->process;
	ssize_t size = pread(process->memory, stack, sizeof(stack), frame.sp);
	uint64_t key = frame.pc ^ frame.lr << 16;

	if (!stopped || size <= 0)
		return 0;
	if (!process->code)
		find_code(process, thread->tid);
	for (int i = 0; i < size / 8; i++)
		if (stack[i] - 4096 < 1ul << 48 && is_code(process, stack[i]))
			key = (key ^ stack[i] ^ (uint64_t)i << 48) * 0x100000001b3;
	for (int i = 0; i < sites; i++)
		if (keys[i] == key)
			return i + 1;
	if (sites == MAX_SITES)
		return 0;
	keys[sites++] = key;
	event("site", "'number':%d,'pc':%lu,'sp':%lu,'fp':%lu,'lr':%lu,'stack':'%s','maps':'%s'",
	      sites, frame.pc, frame.sp, frame.fp, frame.lr, hex(stack, size),
	      hex(process->code, strlen(process->code)));
	return sites;
}
