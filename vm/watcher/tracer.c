// SPDX-License-Identifier: GPL-2.0-only
/* Start the program, and follow each of its threads and children to the end. */
#include "watcher.h"

#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/ptrace.h>

#define LONGEST_TICK_MS	16
#define CHORES_MS	100
#define OUTPUT_KEPT	2000
#define OPTIONS (PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACESECCOMP | PTRACE_O_TRACECLONE | \
		 PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC | \
		 PTRACE_O_TRACEEXIT | PTRACE_O_EXITKILL)

struct threads threads;

static bool filtered;	/* without seccomp in the kernel, every call stops */
static int first_pid, output;

static struct process *new_process(int pid)
{
	struct process *process = allocate(sizeof(*process));
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/mem", pid);
	process->pid = pid;
	process->memory = open(path, O_RDWR);
	return process;
}

static struct thread *find_thread(int tid)
{
	struct thread *thread;

	LIST_FOREACH(thread, &threads, link)
		if (thread->tid == tid)
			break;
	return thread;
}

static struct thread *add_thread(int tid)
{
	const char *group = strstr(read_proc(tid, "status"), "\nTgid:");
	struct thread *thread = allocate(sizeof(*thread)), *other;
	int pid = group ? atoi(group + 6) : tid;

	LIST_FOREACH(other, &threads, link)
		if (other->process->pid == pid && pid != tid)
			break;
	thread->tid = tid;
	thread->pidfd = open_thread(pid, tid);
	thread->process = other ? other->process : new_process(pid);
	thread->process->threads++;
	LIST_INSERT_HEAD(&threads, thread, link);
	return thread;
}

static void remove_thread(struct thread *thread)
{
	if (!thread)
		return;
	if (thread->channel)
		leave_send(thread, -EINTR);
	LIST_REMOVE(thread, link);
	close(thread->pidfd);
	if (!--thread->process->threads) {
		close(thread->process->memory);
		thread->process->memory = -1;
		drop_unused_rings();
	}
	free(thread);
}

static void resume(struct thread *thread, int signal)
{
	ptrace(thread->call || !filtered ? PTRACE_SYSCALL : PTRACE_CONT, thread->tid, 0, signal);
}

static void handle_call(struct thread *thread)
{
	struct ptrace_syscall_info info = { 0 };
	const struct call *call = thread->call;
	int entry = filtered ? PTRACE_SYSCALL_INFO_SECCOMP : PTRACE_SYSCALL_INFO_ENTRY;
	enum next next = RESUME;

	ptrace(PTRACE_GET_SYSCALL_INFO, thread->tid, sizeof(info), &info);
	if (info.op == PTRACE_SYSCALL_INFO_EXIT) {
		if (call && (next = call->leave(thread, info.exit.rval)) != PARK)
			thread->call = NULL;
	} else if (info.op && !(info.arch & __AUDIT_ARCH_64BIT)) {
		cannot_follow("a 32-bit program");
	} else if (info.op == entry) {
		thread->nr = info.entry.nr;
		memcpy(thread->args, info.entry.args, sizeof(thread->args));
		if ((call = find_call(thread)))
			next = call->enter(thread);
		thread->call = next == SEE_EXIT ? call : NULL;
	}
	thread->parked = next == PARK;
	if (!thread->parked)
		resume(thread, 0);
}

static void handle_end(int tid, int status)
{
	if (tid == first_pid)
		event("exit", "'status':%d",
		      WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status));
	switch (WIFSIGNALED(status) ? WTERMSIG(status) : 0) {
	case SIGSEGV: case SIGBUS: case SIGILL: case SIGFPE: case SIGABRT:
		event("crash", "'signal':%d", WTERMSIG(status));
	}
	remove_thread(find_thread(tid));
}

static void handle_stop(int tid, int status)
{
	struct thread *thread = find_thread(tid) ?: add_thread(tid);
	int signal = WSTOPSIG(status);
	unsigned long former = tid;

	switch (status >> 16) {
	case 0:
		if (signal == (SIGTRAP | 0x80))
			return handle_call(thread);
		hide_signal(thread, signal);
		return resume(thread, signal);
	case PTRACE_EVENT_SECCOMP:
		return handle_call(thread);
	case PTRACE_EVENT_STOP:
		if (signal == SIGTRAP)
			break;
		ptrace(PTRACE_LISTEN, tid, 0, 0);
		return;
	case PTRACE_EVENT_EXEC:
		ptrace(PTRACE_GETEVENTMSG, tid, 0, &former);
		remove_thread(thread);
		remove_thread(find_thread(former));
		thread = add_thread(tid);
		break;
	case PTRACE_EVENT_EXIT:
		thread->parked = false;
		check_all(thread->process);
		scan_rings();
	}
	resume(thread, 0);
}

static void launch(char **argv)
{
	struct rlimit unlimited = { RLIM_INFINITY, RLIM_INFINITY };
	int attached[2];
	char nothing;

	if (pipe2(attached, O_CLOEXEC) || (first_pid = fork()) < 0)
		err(1, "fork");
	if (!first_pid) {
		close(attached[1]);
		if (read(attached[0], &nothing, 1))
			_exit(127);
		setsid();
		dup2(output, STDOUT_FILENO);
		dup2(output, STDERR_FILENO);
		/* The limit must apply, so that lowering it makes the kernel refuse a send. */
		setrlimit(RLIMIT_MEMLOCK, &unlimited);
		prctl(PR_CAPBSET_DROP, CAP_IPC_LOCK);
		if (filtered)
			filter_calls();
		become(argv);
	}
	if (ptrace(PTRACE_SEIZE, first_pid, 0, OPTIONS))
		err(1, "ptrace");
	add_thread(first_pid);
	close(attached[1]);
}

static off_t discard_old_output(void)
{
	off_t start = lseek(output, 0, SEEK_END) - OUTPUT_KEPT;

	if (start > 0)
		fallocate(output, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, start);
	return start > 0 ? start : 0;
}

/* Return false if the program has not ended, and will not. */
static bool follow(const sigset_t *child_signal)
{
	long then = now_ms(), chores = then;
	int tick_ms = 1, status, tid;

	while ((tid = waitpid(-1, &status, __WALL | WNOHANG)) >= 0) {
		struct timespec tick = { 0, tick_ms * 1000000 };
		struct thread *thread;
		long now;

		if (tid) {
			(WIFSTOPPED(status) ? handle_stop : handle_end)(tid, status);
			LIST_FOREACH(thread, &threads, link)
				if (thread->parked)
					handle_call(thread);
			/* A look is slow, and urgent only if a thread may need a release. */
			tick_ms = is_holding() && may_be_waiting() ? 1 : LONGEST_TICK_MS / 2;
		} else if (sigtimedwait(child_signal, NULL, &tick) < 0) {
			if (is_stuck(tick_ms))
				return false;
			tick_ms = MIN(2 * tick_ms, LONGEST_TICK_MS);
		}
		tend_gate();
		now = now_ms();
		pass_time(now - then);
		then = now;
		if (now - chores > CHORES_MS) {
			chores = now;
			fflush(stdout);
			discard_old_output();
			if (is_overdue())
				return false;
		}
	}
	return true;
}

static void kill_program(void)
{
	struct thread *thread;
	int status, tid;

	LIST_FOREACH(thread, &threads, link)
		kill(thread->process->pid, SIGKILL);
	while ((tid = waitpid(-1, &status, __WALL)) > 0) {
		if (WIFSTOPPED(status)) {
			kill(tid, SIGKILL);
			ptrace(PTRACE_CONT, tid, 0, 0);
		}
	}
	while (!LIST_EMPTY(&threads))
		remove_thread(LIST_FIRST(&threads));
}

int watch(char **argv)
{
	struct sched_param first = { .sched_priority = 99 };
	struct rlimit files = { 1 << 16, 1 << 16 };
	char text[OUTPUT_KEPT];
	sigset_t child_signal;
	ssize_t size;

	filtered = number_option("seccomp");
	output = memfd_create("output", MFD_CLOEXEC);
	fcntl(output, F_SETFL, O_APPEND);
	launch(argv);
	if (!freopen(option("log"), "w", stdout))
		err(1, "the log");
	/* The program runs only while we wait. */
	sched_setscheduler(0, SCHED_FIFO, &first);
	setrlimit(RLIMIT_NOFILE, &files);
	sigemptyset(&child_signal);
	sigaddset(&child_signal, SIGCHLD);
	sigprocmask(SIG_BLOCK, &child_signal, NULL);
	start_condition();

	if (!follow(&child_signal)) {
		check_all(NULL);
		scan_rings();
		log_waits();
		kill_program();
	}
	log_times();
	size = pread(output, text, sizeof(text), discard_old_output());
	event("output", "'text':'%s'", hex(text, size > 0 ? size : 0));
	close_channels();
	return 0;
}
