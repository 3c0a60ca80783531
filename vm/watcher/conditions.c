// SPDX-License-Identifier: GPL-2.0-only
/*
 * Impose the run's condition. The host has made the gate, and passes the netlink messages that
 * work it. A plug knows two groups of packets: those before its mark, and those after.
 */
#include "watcher.h"

#include <poll.h>
#include <sys/resource.h>

#define MAX_TRACES	16
#define MAX_REFUSALS	32
#define MERGE_STEPS	64
#define HEADROOM	160		/* for the headers of one packet */
#define CHECKED_BYTES	(8 << 20)	/* before each release */
#define BARRIER_MS	30000

static enum { NONE, FIRST_THEN_REST, ALL_AT_ONCE, FIRST_ONLY } holding;
static int gate, probes[2];
static bool catching, marked, occupied, settled;

static long refuse_in, refusals;
static int refusing;			/* the process whose limit is lowered */
static struct rlimit usual_limit;

static int tracing_switch = -1, tracing_marker = -1, traces, open_trace;
static struct shape {
	int site;
	size_t size;
	int trace;
} shapes[8 * MAX_TRACES], *last_shape = shapes;

/* With a value for the message's last four bytes. */
static void tell_gate(const char *name, const uint32_t *value)
{
	const char *digits = option(name);
	unsigned char message[128];
	size_t size = 0;

	for (; *digits; digits += 2)
		message[size++] = strtol((char[]){ digits[0], digits[1], 0 }, NULL, 16);
	if (value)
		memcpy(message + size - sizeof(*value), value, sizeof(*value));
	/* Only a failure is answered. */
	if (send(gate, message, size, 0) < 0 || recv(gate, message, 1, MSG_DONTWAIT) >= 0)
		errx(1, "the gate refuses to %s", name);
}

static void catch(bool wanted)
{
	if (catching != wanted)
		tell_gate(wanted ? "catch" : "pass", NULL);
	catching = wanted;
}

static void mark(void)
{
	if (!marked)
		tell_gate("mark", NULL);
	marked = true;
}

static void release_marked(void)
{
	mark();
	tell_gate("release", NULL);
	marked = false;
}

/* There and back again: what had left before has then arrived, and so has its ACK. */
void barrier(void)
{
	for (int side = 0; side < 2; side++) {
		struct pollfd other = { .fd = probes[!side], .events = POLLIN };
		static long serial;
		long got = 0;

		serial++;
		for (int waited = 0; got != serial; waited += 100) {
			if (waited > BARRIER_MS)
				errx(1, "a plain datagram does not cross the path");
			send(probes[side], &serial, sizeof(serial), MSG_DONTWAIT);
			while (got != serial && poll(&other, 1, 100) > 0)
				recv(other.fd, &got, sizeof(got), MSG_DONTWAIT);
		}
	}
}

static void set_tracing(const char *state)
{
	if (pwrite(tracing_switch, state, 1, 0) < 0)
		err(1, "tracing_on");
}

static struct shape *find_shape(int site, size_t size)
{
	for (struct shape *shape = shapes; shape < last_shape; shape++)
		if (shape->site == site && shape->size == size)
			return shape;
	return NULL;
}

/* Stack traces are slow to read, so the first send of a site and size stands for the others. */
int trace_of(int site, size_t size)
{
	const struct shape *shape = find_shape(site, size);

	if (!shape && open_trace && last_shape < shapes + COUNT(shapes))
		*last_shape++ = (struct shape){ site, size, open_trace };
	return shape ? shape->trace : open_trace;
}

/* The kernel refuses what it cannot charge. A sendmmsg() may get its first message through. */
static void refuse(struct thread *thread, size_t first, int count)
{
	size_t page = getpagesize();
	struct rlimit limit;

	if (prlimit(thread->process->pid, RLIMIT_MEMLOCK, NULL, &usual_limit))
		return;
	limit = usual_limit;
	limit.rlim_cur = count > 1 && refusals % 2 ? (first / page + 2) * page : 0;
	prlimit(refusing = thread->process->pid, RLIMIT_MEMLOCK, &limit, NULL);
}

void lift_refusal(void)
{
	if (refusing)
		prlimit(refusing, RLIMIT_MEMLOCK, &usual_limit, NULL);
	refusing = 0;
}

void before_send(struct thread *thread, size_t first, int count)
{
	static long batches;

	thread->batch = ++batches;
	/* Every third call, but never the retry of one that was refused. */
	thread->refused = refuse_in && !thread->refused && !refusing && !--refuse_in;
	if (thread->refused) {
		refuse_in = ++refusals < MAX_REFUSALS ? 2 : 0;
		refuse(thread, first, count);
	}
	if (tracing_switch >= 0 && !open_trace && traces < MAX_TRACES &&
	    !find_shape(thread->site, first)) {
		set_tracing("1");
		dprintf(tracing_marker, "%d", open_trace = ++traces);
	}
	if (holding == FIRST_ONLY && !occupied) {
		uint32_t limit = MIN(first, 1 << 20) + HEADROOM;

		/* Of a batch, keep only the first clone. The packets themselves have left. */
		if (number_option("mirrored"))
			tell_gate("limit", &limit);
		else
			event("late", "'held':true");
	}
	if (holding) {
		catch(holding != FIRST_ONLY || !occupied);
		occupied = true;
		settled = false;
	}
}

void after_send(struct thread *thread)
{
	if (thread->refused)
		lift_refusal();
	if (open_trace) {
		barrier();
		set_tracing("0");
		open_trace = 0;
	}
	if (holding == FIRST_THEN_REST && occupied)
		mark();
}

bool is_holding(void)
{
	return occupied;
}

/* The program waits: give it the least that may end its wait. */
void let_go(void)
{
	long unsent = unacknowledged();
	int steps = holding == ALL_AT_ONCE ? MERGE_STEPS : 1;

	if (holding == FIRST_ONLY) {
		/* The sends that pass come first, and may be all that it waits for. */
		barrier();
		if (!settled || unsent != unacknowledged()) {
			settled = true;
			return;
		}
		catch(occupied = false);
		event("late", "'held':false");
	}
	check_range(NULL, 0, SIZE_MAX, CHECKED_BYTES);
	puts("{\"event\":\"release\"}");
	for (long before = -1; steps-- && unsent != before;) {
		before = unsent;
		release_marked();
		barrier();
		unsent = unacknowledged();
	}
}

void open_gate(void)
{
	if (occupied) {
		release_marked();
		release_marked();
		catch(occupied = false);
		if (holding == FIRST_ONLY)
			event("late", "'held':false");
	}
}

/* With no send pending or under way, the program's other traffic need not wait. */
void tend_gate(void)
{
	struct thread *thread;

	if (!occupied || !TAILQ_EMPTY(&pending))
		return;
	LIST_FOREACH(thread, &threads, link)
		if (thread->channel && thread->zerocopy)
			return;
	open_gate();
}

void start_condition(void)
{
	int tracing = open(option("tracing"), O_DIRECTORY);
	int agent = open_thread(getppid(), getppid());

	holding = number_option("holding");
	refuse_in = number_option("first_refusal");
	probes[0] = take_descriptor(agent, number_option("near"));
	probes[1] = take_descriptor(agent, number_option("far"));
	if (holding)
		gate = take_descriptor(agent, number_option("gate"));
	if (tracing >= 0) {
		tracing_switch = openat(tracing, "tracing_on", O_WRONLY);
		tracing_marker = openat(tracing, "trace_marker", O_WRONLY);
		set_tracing("0");
	}
}
