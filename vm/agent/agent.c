// SPDX-License-Identifier: GPL-2.0-only
/* Make the system calls that the host asks for. The agent knows nothing of any test. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent.h"

/* Where the host lays out the arguments that calls point to. */
#define SCRATCH_SIZE (256ul << 20)

struct reader {
	int fd;
	size_t start, end;
	char data[65536];
};

static int channel;
static pthread_mutex_t output_lock = PTHREAD_MUTEX_INITIALIZER;
static char output[32768];
static size_t output_size;
static long results[RESULTS_KEPT];

static void serve(void) __attribute__((noreturn));

static bool write_all(int fd, const void *data, size_t size)
{
	while (size) {
		ssize_t written = write(fd, data, size);

		if (written < 0 && errno == EINTR)
			continue;
		if (written <= 0)
			return false;
		data = (const char *)data + written;
		size -= written;
	}
	return true;
}

static bool read_all(struct reader *reader, void *data, size_t size)
{
	while (size) {
		size_t available = reader->end - reader->start;
		size_t taken = size < available ? size : available;

		if (!available) {
			ssize_t got = read(reader->fd, reader->data, sizeof(reader->data));

			if (got < 0 && errno == EINTR)
				continue;
			if (got <= 0)
				return false;
			reader->start = 0;
			reader->end = got;
			continue;
		}
		memcpy(data, reader->data + reader->start, taken);
		reader->start += taken;
		data = (char *)data + taken;
		size -= taken;
	}
	return true;
}

static void flush_locked(void)
{
	if (!write_all(channel, output, output_size))
		err(1, "writing to the host");
	output_size = 0;
}

static void append_locked(const void *data, size_t size)
{
	if (output_size + size > sizeof(output))
		flush_locked();
	if (size > sizeof(output)) {
		if (!write_all(channel, data, size))
			err(1, "writing to the host");
	} else if (size) {
		memcpy(output + output_size, data, size);
		output_size += size;
	}
}

/* Replies are batched, because under emulation each write costs more than most calls. */
static void send_reply(struct reply reply, const void *data, bool flush)
{
	pthread_mutex_lock(&output_lock);
	append_locked(&reply, sizeof(reply));
	append_locked(data, reply.size);
	if (flush)
		flush_locked();
	pthread_mutex_unlock(&output_lock);
}

static void flush_replies(void)
{
	pthread_mutex_lock(&output_lock);
	flush_locked();
	pthread_mutex_unlock(&output_lock);
}

static void *allocate(size_t size)
{
	void *memory = calloc(1, size + 1);

	if (!memory)
		err(1, "calloc");
	return memory;
}

static void start_thread(void *(*function)(void *), void *argument)
{
	pthread_t thread;

	errno = pthread_create(&thread, NULL, function, argument);
	if (errno)
		err(1, "pthread_create");
	pthread_detach(thread);
}

static long native_nothing(const long *args)
{
	return args[0];
}

/* In the order of NATIVE_CALLS in zcbed/guest/syscalls.py. */
static long (*const native_calls[])(const long *) = {
	native_nothing, native_fork, native_spawn, native_fill, native_unmap, native_flood,
	native_relay, native_accept_queued, native_bench, native_exchange, native_stream,
	native_i386_call, native_partner, native_race, native_read_errors, native_publish,
};

long make_call(long number, const long *args)
{
	long result;

	if (number < 0)
		return native_calls[-1 - number](args);
	result = syscall(number, args[0], args[1], args[2], args[3], args[4], args[5]);
	return result == -1 ? -errno : result;
}

static long execute(const struct request *request, bool flush)
{
	struct reply reply = { .tag = request->tag, .size = request->out_size };

	reply.result = make_call(request->number, request->args);
	if (request->flags & REQUEST_COUNTED && reply.result > 0)
		reply.size += reply.result;
	send_reply(reply, (char *)request->address + request->out_offset, flush);
	return reply.result;
}

static void *execute_in_background(void *argument)
{
	struct request *request = argument;
	struct reply started = { .tag = request->tag | TAG_STARTED, .result = gettid() };

	send_reply(started, NULL, true);
	execute(request, true);
	free(request);
	return NULL;
}

static void *relay_replies(void *argument)
{
	struct reader *worker = argument;
	struct reply reply;

	while (read_all(worker, &reply, sizeof(reply))) {
		void *data = allocate(reply.size);

		if (read_all(worker, data, reply.size))
			send_reply(reply, data, true);
		free(data);
	}
	close(worker->fd);
	free(worker);
	return NULL;
}

/* Start a worker, which serves requests in a process of its own. args[0] receives its pid. */
long native_fork(const long *args)
{
	struct reader *worker;
	int pair[2], requests;
	pid_t pid;

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
		return -errno;
	pthread_mutex_lock(&output_lock);
	pid = fork();
	pthread_mutex_unlock(&output_lock);
	if (pid < 0)
		err(1, "fork");
	if (!pid) {
		close(channel);
		close(pair[0]);
		channel = pair[1];
		output_size = 0;
		serve();
	}
	close(pair[1]);
	*(pid_t *)args[0] = pid;

	/* The host closes this one, and the relay the other. */
	requests = dup(pair[0]);
	worker = allocate(sizeof(*worker));
	worker->fd = pair[0];
	start_thread(relay_replies, worker);
	return requests;
}

static void forward(struct reader *input, struct request *request)
{
	void *data = allocate(request->in_size);
	int worker = request->worker;

	request->worker = 0;
	if (!read_all(input, data, request->in_size))
		_exit(0);
	if (!write_all(worker, request, sizeof(*request)) ||
	    !write_all(worker, data, request->in_size))
		send_reply((struct reply){ .tag = request->tag, .result = -ESRCH }, NULL, true);
	free(data);
}

static void serve(void)
{
	struct reader *input = allocate(sizeof(*input));
	struct request request;

	input->fd = channel;
	for (;;) {
		if (input->start == input->end)
			flush_replies();
		if (!read_all(input, &request, sizeof(request)))
			_exit(0);
		if (request.worker) {
			forward(input, &request);
			continue;
		}
		if (!read_all(input, (void *)request.address, request.in_size))
			_exit(0);
		for (int i = 0; i < 6; i++)
			if (request.references & (1 << i))
				request.args[i] = results[request.args[i] % RESULTS_KEPT];
		if (request.flags & REQUEST_BACKGROUND)
			start_thread(execute_in_background,
				     memcpy(allocate(sizeof(request)), &request, sizeof(request)));
		else
			results[request.tag % RESULTS_KEPT] = execute(&request, false);
	}
}

int main(void)
{
	uint64_t greeting[] = { getpid(), 0, SCRATCH_SIZE, sysconf(_SC_PAGESIZE) };
	void *scratch = mmap(NULL, SCRATCH_SIZE, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (scratch == MAP_FAILED)
		err(1, "mmap");
	greeting[1] = (uintptr_t)scratch;
	signal(SIGPIPE, SIG_IGN);
	channel = open_host_port();
	send_reply((struct reply){ .size = sizeof(greeting) }, greeting, true);
	serve();
}
