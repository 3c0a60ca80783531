/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The watcher runs a program under ptrace, imposes one condition on its sends, and logs what it
 * sees as lines of JSON. zcbed/audit/events.py reads them, and the host does the judging.
 */
#ifndef ZCBED_WATCHER_H
#define ZCBED_WATCHER_H

#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define COUNT(array)	(sizeof(array) / sizeof((array)[0]))
#define MIN(a, b)	((a) < (b) ? (a) : (b))
#define MAX_PARTS	1024	/* UIO_MAXIOV */

/* An address space. It is never freed, since sends outlive it. */
struct process {
	int pid, threads;
	int memory;		/* /proc/PID/mem, which reads as empty once the space is gone */
	char *code;		/* the executable lines of /proc/PID/maps, or NULL if stale */
	struct iovec *code_ranges;
	int code_count;
};

struct thread {
	LIST_ENTRY(thread) link;
	struct process *process;
	int tid, pidfd;
	long nr;		/* the last call that it was stopped in */
	uint64_t args[6];
	const struct call *call;	/* set until that call's exit is handled */
	bool parked;		/* stays stopped until another thread's send has returned */
	struct channel *channel;	/* that it is sending on */
	bool zerocopy, refused;
	int site;
	long batch;		/* counts the calls that send */
	uint64_t saved;		/* what the entry of a call changed, for its exit to put back */
	long wait_ms;		/* of its last wait, or 0 once that is paid for */
	long looked_at;		/* the count of progress when it last waited */
	long vain_looks;	/* for a completion, since the program's last progress */
	int vain_site;
};

enum next { RESUME, SEE_EXIT, PARK };

struct call {
	long nr;
	enum next (*enter)(struct thread *);
	enum next (*leave)(struct thread *, long result);
	int flags_index;	/* with a mask, stop only if this argument has one of its bits */
	uint32_t mask;
};

/* A socket. While sends are pending we keep a descriptor, to see what the program left unread. */
struct channel {
	LIST_ENTRY(channel) link;
	ino_t inode;
	int fd, family, protocol, users, pending;
	uint32_t next_id;
	bool open, flag_ignored;
	bool garbled;		/* a notification was read without its ids */
	struct thread *sender;
};

struct send {
	TAILQ_ENTRY(send) link;
	long number;
	struct process *process;
	struct channel *channel;	/* NULL for io_uring's fixed files */
	uint32_t id;
	int count;
	struct piece *pieces;
	/* Of io_uring: */
	struct ring *ring;
	uint64_t user_data, tag;
	bool reports_usage, has_result, linked, posted;
	uint32_t position;	/* of its notification in the CQ, once posted */
};

LIST_HEAD(threads, thread);
LIST_HEAD(channels, channel);
TAILQ_HEAD(sends, send);
extern struct threads threads;
extern struct channels channels;
extern struct sends pending;

/* main.c */
const char *option(const char *name);
long number_option(const char *name);
void *allocate(size_t size);
long now_ms(void);
void event(const char *name, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *hex(const void *data, size_t size);
void cannot_follow(const char *what);
void become(char **argv) __attribute__((noreturn));

/* sink.c */
int sink(void);

/* tracee.c */
bool peek(const struct process *process, uint64_t address, void *data, size_t size);
void poke(const struct process *process, uint64_t address, const void *data, size_t size);
char *read_proc(int tid, const char *name);
int open_thread(int pid, int tid);
int take_descriptor(int pidfd, int fd);
ino_t inode_of(const struct thread *thread, int fd);
void set_second_argument(const struct thread *thread, uint64_t value);
void hide_signal(const struct thread *thread, int signal);
int call_site(const struct thread *thread);

/* tracer.c */
int watch(char **argv);

/* calls.c */
const struct call *find_call(const struct thread *thread);
void filter_calls(void);

/* buffers.c */
int read_vector(const struct process *, uint64_t address, size_t count, struct iovec *parts);
int read_message(const struct process *process, uint64_t address, struct iovec *parts);
size_t total_size(const struct iovec *parts, int count);
void describe_buffers(struct send *send, const struct iovec *parts, int count);
void limit_buffers(struct send *send, size_t size);
void watch_buffers(struct send *send);
void unwatch_buffers(struct send *send);
void check_buffers(struct send *send);
void check_range(const struct process *process, uint64_t address, size_t size, size_t budget);
void forget_range(const struct process *process, uint64_t address, size_t size);
#define check_all(process)	check_range(process, 0, SIZE_MAX, SIZE_MAX)
#define log_known_changes()	check_range(NULL, 0, SIZE_MAX, 0)

/* channels.c */
int socket_option(int fd, int level, int name);
int queued(const struct channel *channel, int request);
struct channel *find_channel(ino_t inode);
struct channel *get_channel(const struct thread *thread, int fd);
void put_channel(struct channel *channel);
bool sends_zerocopy(ino_t inode);
long unacknowledged(void);
void tend_channels(void);

/* sends.c */
struct send *new_send(const struct thread *, struct channel *, const char *call, size_t size);
void log_result(const struct send *send, long result, long long stream_end);
void end_send(struct send *send);
enum next enter_send(struct thread *thread);
enum next leave_send(struct thread *thread, long result);

/* errqueue.c */
enum next enter_receive(struct thread *thread);
enum next leave_receive(struct thread *thread, long result);
void close_channels(void);

/* rings.c */
enum next enter_ring_setup(struct thread *thread);
enum next leave_ring_setup(struct thread *thread, long result);
enum next enter_ring(struct thread *thread);
enum next leave_ring(struct thread *thread, long result);
enum next enter_ring_register(struct thread *thread);
bool is_sending_ring(ino_t inode);
void scan_rings(void);
void drop_unused_rings(void);

/* conditions.c */
void start_condition(void);
void before_send(struct thread *thread, size_t first, int count);
void after_send(struct thread *thread);
int trace_of(int site, size_t size);
void lift_refusal(void);
void barrier(void);
bool is_holding(void);
void let_go(void);
void open_gate(void);
void tend_gate(void);

/* waits.c */
enum next enter_wait(struct thread *thread);
enum next enter_timer(struct thread *thread);
void looked(struct thread *thread, bool for_completion);
bool may_be_waiting(void);
void made_progress(void);
void pass_time(long ms);
bool is_stuck(int tick_ms);
bool is_overdue(void);
void log_waits(void);
void log_times(void);

#endif
