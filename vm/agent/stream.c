// SPDX-License-Identifier: GPL-2.0-only
/* A byte stream between two CPUs, written and read in seeded random sizes. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include <linux/tcp.h>

#include "agent.h"

#define PERIOD		65521	/* a prime, so that no misplaced block matches */
#define SIZE_BITS	15
#define MAX_SIZE	(1 << SIZE_BITS)

/* The layout is mirrored by zcbed/proposals/stream.py. */
struct stream {
	int32_t writer, reader;
	uint32_t size, seed, writer_cpu;
	/* Results */
	_Atomic uint32_t sent, received;
	uint32_t switches;	/* sends that avoided TCP, after one that did not */
	_Atomic int32_t error;	/* the first; -EILSEQ for a wrong byte */
};

struct run {
	struct stream *stream;
	unsigned char content[PERIOD + MAX_SIZE], buffer[MAX_SIZE];
};

static void fail(struct stream *stream, int error)
{
	atomic_compare_exchange_strong(&stream->error, &(int32_t){ 0 }, -error);
}

static void pin(struct stream *stream, int cpu)
{
	cpu_set_t cpus = {};

	CPU_SET(cpu, &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus))
		fail(stream, errno);
}

/* Each power of two is as likely as any other. */
static size_t random_size(unsigned int *seed, size_t left)
{
	size_t limit = 1 << rand_r(seed) % (SIZE_BITS + 1), size = 1 + rand_r(seed) % limit;

	return size < left ? size : left;
}

static uint64_t tcp_bytes(int socket)
{
	struct tcp_info info = {};

	getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) });
	return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes;
}

static void *write_stream(void *argument)
{
	struct run *run = argument;
	struct stream *stream = run->stream;
	unsigned int seed = stream->seed;
	uint64_t through_tcp = tcp_bytes(stream->writer);
	bool used_tcp = false;

	pin(stream, stream->writer_cpu);
	while (stream->sent < stream->size && !stream->error) {
		size_t size = random_size(&seed, stream->size - stream->sent);
		ssize_t taken = send(stream->writer, run->content + stream->sent % PERIOD, size, 0);
		uint64_t before = through_tcp;

		if (taken < 0) {
			fail(stream, errno);
			break;
		}
		stream->sent += taken;
		through_tcp = tcp_bytes(stream->writer);
		stream->switches += used_tcp && through_tcp == before;
		used_tcp = through_tcp != before;

		/* Let the reader all but catch up, so that the next send races its last read. */
		if (used_tcp && rand_r(&seed) % 2) {
			uint32_t lag = rand_r(&seed) % 2 * random_size(&seed, stream->sent);

			while (stream->received < stream->sent - lag && !stream->error)
				sched_yield();
		}
	}
	return NULL;
}

static void read_stream(struct run *run)
{
	static const int modes[] = { 0, 0, MSG_DONTWAIT, MSG_PEEK };
	struct stream *stream = run->stream;
	unsigned int seed = ~stream->seed;

	pin(stream, !stream->writer_cpu);
	while (stream->received < stream->size && !stream->error) {
		int flags = modes[rand_r(&seed) % 4];
		size_t size = random_size(&seed, stream->size - stream->received);
		ssize_t got = recv(stream->reader, run->buffer, size, flags);

		if (got < 0 && errno == EAGAIN && flags == MSG_DONTWAIT)
			continue;
		if (got <= 0)
			fail(stream, got ? errno : EPIPE);
		else if (memcmp(run->buffer, run->content + stream->received % PERIOD, got))
			fail(stream, EILSEQ);
		else if (flags != MSG_PEEK)
			stream->received += got;
	}
}

/* args[0] is a struct stream. Both sockets need timeouts. The calling thread is left pinned. */
long native_stream(const long *args)
{
	struct run *run = malloc(sizeof(*run));
	unsigned int seed;
	pthread_t writer;

	if (!run)
		return -ENOMEM;
	run->stream = (void *)args[0];
	seed = run->stream->seed;
	for (size_t i = 0; i < sizeof(run->content); i++)
		run->content[i] = i < PERIOD ? rand_r(&seed) >> 8 : run->content[i - PERIOD];
	errno = pthread_create(&writer, NULL, write_stream, run);
	if (errno)
		err(1, "pthread_create");
	read_stream(run);
	pthread_join(writer, NULL);
	free(run);
	return 0;
}
