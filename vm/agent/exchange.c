// SPDX-License-Identifier: GPL-2.0-only
/* The measured loop of `zcbed bench splice-pair`: netperf's TCP_RR and TCP_STREAM. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <sys/socket.h>

#include "agent.h"

#define MAX_SIZE 65536

/* The layouts are mirrored by zcbed/bench/local.py. */
struct end {
	int32_t socket, cpu;
	/* Results */
	int64_t error;
	uint64_t busy, elapsed, switches;
};

struct exchange {
	uint32_t size, count, responses, unused;
	struct end client, server;
};

static pthread_barrier_t starting_line;

/* SMC cuts even a blocking send short when its buffer is full. */
static int put(const struct end *end, const char *buffer, size_t size)
{
	for (ssize_t taken; size; buffer += taken, size -= taken)
		if ((taken = send(end->socket, buffer, size, 0)) < 0)
			return -errno;
	return 0;
}

static int get(const struct end *end, char *buffer, size_t size)
{
	for (ssize_t got; size; buffer += got, size -= got)
		if ((got = recv(end->socket, buffer, size, 0)) <= 0)
			return got ? -errno : -EPIPE;
	return 0;
}

static int client(const struct exchange *exchange, const struct end *end)
{
	static char buffer[MAX_SIZE];
	int error = 0;

	for (uint32_t i = 0; i < exchange->count && !error; i++) {
		error = put(end, buffer, exchange->size);
		if (!error && exchange->responses)
			error = get(end, buffer, exchange->size);
	}
	if (error || exchange->responses)
		return error;

	/* Nagle's algorithm would keep the stream's end until a delayed ACK. */
	for (int on = 1; on >= 0; on--)
		setsockopt(end->socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	return get(end, buffer, 1);
}

static int server(const struct exchange *exchange, const struct end *end)
{
	uint64_t left = (uint64_t)exchange->count * exchange->size;
	static char buffer[MAX_SIZE];
	int error = 0;

	if (exchange->responses) {
		for (uint32_t i = 0; i < exchange->count && !error; i++)
			error = get(end, buffer, exchange->size) ?: put(end, buffer, exchange->size);
		return error;
	}
	while (left) {
		ssize_t got = recv(end->socket, buffer, sizeof(buffer), 0);

		if (got <= 0)
			return got ? -errno : -EPIPE;
		left -= got;
	}
	return put(end, buffer, 1);
}

static void *measure(const struct exchange *exchange, struct end *end)
{
	cpu_set_t cpus = {};

	CPU_SET(end->cpu, &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus))
		err(1, "sched_setaffinity");
	pthread_barrier_wait(&starting_line);
	end->switches = -context_switches();
	end->busy = -read_clock(CLOCK_THREAD_CPUTIME_ID);
	end->elapsed = -read_clock(CLOCK_MONOTONIC_RAW);
	end->error = (end == &exchange->client ? client : server)(exchange, end);
	end->elapsed += read_clock(CLOCK_MONOTONIC_RAW);
	end->busy += read_clock(CLOCK_THREAD_CPUTIME_ID);
	end->switches += context_switches();
	return NULL;
}

static void *measure_server(void *exchange)
{
	return measure(exchange, &((struct exchange *)exchange)->server);
}

/* args[0] is a struct exchange. Both sockets need timeouts. The calling thread is left pinned. */
long native_exchange(const long *args)
{
	struct exchange *exchange = (void *)args[0];
	pthread_t thread;

	if (exchange->size > MAX_SIZE)
		return -EMSGSIZE;
	pthread_barrier_init(&starting_line, NULL, 2);
	errno = pthread_create(&thread, NULL, measure_server, exchange);
	if (errno)
		err(1, "pthread_create");
	measure(exchange, &exchange->client);
	pthread_join(thread, NULL);
	pthread_barrier_destroy(&starting_line);
	return 0;
}
