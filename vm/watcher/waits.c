// SPDX-License-Identifier: GPL-2.0-only
/*
 * Decide when the program has waited long enough for a release, and when it waits in vain. Its
 * patience is counted in the timeouts that it asks for, which the speed of the host cannot change.
 */
#include "watcher.h"

#include <limits.h>
#include <poll.h>
#include <sys/ptrace.h>
#include <sys/select.h>
#include <sys/wait.h>

#define FOREVER		LONG_MAX
#define LONG_HOLD_MS	200	/* what one TCP retransmission adds */
#define SHORT_HOLD_MS	16	/* once two long ones have been sat out */
#define LOOK_MS		3	/* what one look counts for */
#define LONGEST_STEP_MS	100	/* anything longer is the host's stall, not the program's time */
#define CERTAIN_LOOKS	20
#define QUIET_MS	200

#define URING_EXT_ARG	(1u << 3)

/* An OTHER wait may have a timeout that we do not know. */
enum kind { OTHER, POLL, SELECT, EPOLL, RING, RECEIVE, SLEEP, PEER_THREAD };

static long progress = 1, waited_ms, sat_out_ms;
static long elapsed_ms, quiet_ms, longest_quiet_ms, longest_stall_ms, tended_ms;
static int hopeless_looks;
static bool has_timer, has_timeouts, entered_wait;

static long timeout_at(const struct thread *thread, uint64_t address, long per_ms)
{
	struct timespec time;

	if (!address || !peek(thread->process, address, &time, sizeof(time)))
		return FOREVER;
	return MIN(time.tv_sec, INT_MAX) * 1000 + time.tv_nsec / per_ms;
}

static bool has_receive_timeout(const struct thread *thread, int theirs)
{
	int fd = take_descriptor(thread->pidfd, theirs);
	struct timeval timeout = { 0 };
	socklen_t size = sizeof(timeout);

	getsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, &size);
	close(fd);
	return fd < 0 || timeout.tv_sec || timeout.tv_usec;
}

static enum kind classify(const struct thread *thread, long nr, const uint64_t *args, long *ms)
{
	uint64_t extra[3] = { 0 };

	*ms = FOREVER;
	switch (nr) {
#ifdef __x86_64__
	case SYS_poll:
		*ms = (int)args[2] < 0 ? FOREVER : (int)args[2];
		return POLL;
	case SYS_select:
		*ms = timeout_at(thread, args[4], 1000);
		return SELECT;
	case SYS_epoll_wait:
#endif
	case SYS_epoll_pwait:
		*ms = (int)args[3] < 0 ? FOREVER : (int)args[3];
		return EPOLL;
	case SYS_epoll_pwait2:
		*ms = timeout_at(thread, args[3], 1000000);
		return EPOLL;
	case SYS_ppoll:
		*ms = timeout_at(thread, args[2], 1000000);
		return POLL;
	case SYS_pselect6:
		*ms = timeout_at(thread, args[4], 1000000);
		return SELECT;
	case SYS_io_uring_enter:
		if (args[3] & URING_EXT_ARG)
			*ms = !peek(thread->process, args[4], extra, sizeof(extra)) ?
			      LONG_HOLD_MS : timeout_at(thread, extra[2], 1000000);
		return RING;
	case SYS_nanosleep: case SYS_clock_nanosleep:
		*ms = timeout_at(thread, args[nr == SYS_nanosleep ? 0 : 2], 1000000);
		return SLEEP;
	case SYS_read: case SYS_readv: case SYS_recvfrom: case SYS_recvmsg: case SYS_recvmmsg:
	case SYS_accept: case SYS_accept4:
		return has_receive_timeout(thread, args[0]) ? OTHER : RECEIVE;
	case SYS_futex:
		return args[3] ? OTHER : PEER_THREAD;
#ifdef __x86_64__
	case SYS_pause:
#endif
	case SYS_wait4: case SYS_waitid: case SYS_rt_sigsuspend: case SYS_exit:
		return PEER_THREAD;
	}
	return OTHER;
}

/* What a thread is asleep in. One that waits for the disk, or for us, is as good as running. */
struct sleep {
	bool asleep;
	long nr, ms;
	uint64_t args[6];
	enum kind kind;
};

static struct sleep sleep_of(const struct thread *thread)
{
	const char *state = strrchr(read_proc(thread->tid, "stat"), ')');
	struct sleep is = { .asleep = true, .nr = -1, .ms = FOREVER, .kind = PEER_THREAD };
	uint64_t *a = is.args;

	if (thread->parked || !state || state[2] == 'Z')
		return is;
	is.asleep = state[2] == 'S' &&
		    sscanf(read_proc(thread->tid, "syscall"), "%ld %lx %lx %lx %lx %lx %lx", &is.nr,
			   a, a + 1, a + 2, a + 3, a + 4, a + 5) == 7;
	is.kind = classify(thread, is.nr, is.args, &is.ms);
	return is;
}

static bool is_zerocopy_file(ino_t inode)
{
	return inode && (sends_zerocopy(inode) || is_sending_ring(inode));
}

/* Whether a completion is among the things that a call waits for, or is meant to be. */
static bool awaits_completion(const struct thread *thread, enum kind kind, const uint64_t *args)
{
	struct pollfd entry;
	char name[32];
	fd_set set;

	for (uint32_t i = 0; kind == POLL && i < (uint32_t)args[1]; i++)
		if (peek(thread->process, args[0] + i * sizeof(entry), &entry, sizeof(entry)) &&
		    is_zerocopy_file(inode_of(thread, entry.fd)))
			return true;
	for (int i = 1; kind == SELECT && i <= 3; i++) {
		int count = MIN((uint32_t)args[0], FD_SETSIZE);

		if (args[i] && peek(thread->process, args[i], &set, (count + 7) / 8))
			for (int fd = 0; fd < count; fd++)
				if (FD_ISSET(fd, &set) && is_zerocopy_file(inode_of(thread, fd)))
					return true;
	}
	if (kind == EPOLL) {
		snprintf(name, sizeof(name), "fdinfo/%d", (int)args[0]);
		for (char *at = read_proc(thread->tid, name); (at = strstr(at, " ino:")); at++)
			if (is_zerocopy_file(strtoull(at + 5, NULL, 16)))
				return true;
	}
	if (kind == RECEIVE)
		return is_zerocopy_file(inode_of(thread, args[0]));
	return kind == RING && is_sending_ring(0);
}

static void spend(long ms)
{
	long hold_ms = sat_out_ms < 2 * LONG_HOLD_MS ? LONG_HOLD_MS : SHORT_HOLD_MS;

	if (!is_holding())
		return;
	if (ms < hold_ms - waited_ms) {
		waited_ms += ms;
		return;
	}
	if (waited_ms > SHORT_HOLD_MS && waited_ms != FOREVER)
		sat_out_ms += waited_ms;
	waited_ms = FOREVER;
	let_go();
}

bool may_be_waiting(void)
{
	return entered_wait;
}

void made_progress(void)
{
	entered_wait = false;
	progress++;
	waited_ms = quiet_ms = tended_ms = hopeless_looks = 0;
}

static void count_look(struct thread *thread, bool in_vain)
{
	if (thread->looked_at != progress)
		thread->vain_looks = 0;
	thread->looked_at = progress;
	if (in_vain && !thread->vain_looks++) {
		thread->vain_site = call_site(thread);
		if (TAILQ_EMPTY(&pending) && !number_option("peer_may_talk"))
			event("vain", "'site':%d", thread->vain_site);
	}
	hopeless_looks = 0;
	spend(LOOK_MS);
}

void looked(struct thread *thread, bool for_completion)
{
	count_look(thread, for_completion && quiet_ms > QUIET_MS);
}

enum next enter_wait(struct thread *thread)
{
	enum kind kind = classify(thread, thread->nr, thread->args, &thread->wait_ms);
	bool suspect;

	scan_rings();
	entered_wait |= thread->wait_ms > 0;
	has_timeouts |= thread->wait_ms && thread->wait_ms != FOREVER;
	suspect = quiet_ms > QUIET_MS || (thread->wait_ms > QUIET_MS && TAILQ_EMPTY(&pending));
	/* A sleep proves nothing about a completion. Only one that follows a look is a wait. */
	if (kind == SLEEP && thread->looked_at != progress)
		thread->wait_ms = 0;
	count_look(thread, suspect && awaits_completion(thread, kind, thread->args));
	return RESUME;
}

/* A timer, or the disk, may end a wait that looks hopeless. */
enum next enter_timer(struct thread *thread)
{
	(void)thread;
	has_timer = true;
	return RESUME;
}

void pass_time(long ms)
{
	if (!TAILQ_EMPTY(&pending) && ms > longest_stall_ms)
		longest_stall_ms = ms;
	elapsed_ms += MIN(ms, LONGEST_STEP_MS);
	quiet_ms += MIN(ms, LONGEST_STEP_MS);
	if (quiet_ms > longest_quiet_ms)
		longest_quiet_ms = quiet_ms;
	/* Ever more rarely, since it is slow. */
	if (!TAILQ_EMPTY(&pending) && quiet_ms >= 2 * tended_ms + QUIET_MS) {
		tended_ms = quiet_ms;
		tend_channels();
		barrier();
	}
}

/* Called when the program has made no call for a tick. Return whether it never will. */
bool is_stuck(int tick_ms)
{
	bool hopeless = !has_timer && !number_option("peer_may_talk");
	struct thread *thread, *soonest = NULL;

	scan_rings();
	/* A call that has submitted its sends may stay to wait for them. */
	LIST_FOREACH(thread, &threads, link)
		if (thread->refused && thread->call && sleep_of(thread).asleep)
			lift_refusal();
	LIST_FOREACH(thread, &threads, link) {
		struct sleep is = sleep_of(thread);

		if (!is.asleep) {
			hopeless_looks = 0;
			spend(tick_ms);
			return false;
		}
		hopeless &= is.ms == FOREVER && is.kind != OTHER;
		if (is.ms != FOREVER && (!soonest || thread->wait_ms < soonest->wait_ms))
			soonest = thread;
	}
	if (!soonest || soonest->wait_ms || waited_ms == FOREVER)
		spend(soonest ? soonest->wait_ms : FOREVER);
	if (soonest)
		soonest->wait_ms = 0;
	/* Data that TCP still has may yet be acknowledged, and a completion follow. */
	hopeless_looks = hopeless && !unacknowledged() ? hopeless_looks + 1 : 0;
	if (hopeless_looks > CERTAIN_LOOKS / 2)
		barrier();
	return hopeless_looks > CERTAIN_LOOKS;
}

bool is_overdue(void)
{
	return elapsed_ms > number_option("limit_ms") || quiet_ms > number_option("quiet_limit_ms");
}

void log_waits(void)
{
	struct thread *thread;

	event("endless", "'certain':%d,'quiet_ms':%ld,'unsent':%ld", hopeless_looks > CERTAIN_LOOKS,
	      quiet_ms, unacknowledged());
	LIST_FOREACH(thread, &threads, link) {
		bool loops = thread->looked_at == progress && thread->vain_looks > 1;
		struct sleep is = sleep_of(thread);
		bool awaits = is.asleep && awaits_completion(thread, is.kind, is.args);
		int site = thread->vain_site;

		if (is.asleep && is.nr < 0)
			continue;
		if (!loops) {
			ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0);
			for (int n = 50; n-- && !waitpid(thread->tid, NULL, __WALL | WNOHANG);)
				usleep(10000);
			site = call_site(thread);
		}
		event("wait", "'call':%ld,'site':%d,'blocked':%d,'loops':%d,'for_completion':%d",
		      is.asleep ? is.nr : -1, site, is.asleep && is.ms == FOREVER, loops,
		      loops || awaits);
	}
}

void log_times(void)
{
	event("times", "'ended_quietly':%d,'longest_quiet_ms':%ld,'longest_stall_ms':%ld",
	      quiet_ms > QUIET_MS, longest_quiet_ms, has_timeouts ? longest_stall_ms : 0);
}
