// SPDX-License-Identifier: GPL-2.0-only
/* Correct, although much of it looks like a mistake. */
#include "ring.h"

static char constant[SIZE];
static int shared;

static void unmaps_and_maps_again(int fd)
{
	for (int i = 0, flags = MAP_PRIVATE | MAP_ANONYMOUS; i < 4; i++) {
		static char *page;

		page = mmap(page, SIZE, PROT_READ | PROT_WRITE,
			    flags | (i % 2 ? MAP_FIXED : 0), -1, 0);
		send_or_copy(fd, memset(page, 'a' + i, SIZE), SIZE);
		if (i == 1)
			munmap(page, SIZE);
		if (i == 3 && !madvise(page, SIZE, MADV_DONTNEED))
			memset(page, 'X', SIZE);
	}
	await_all(fd);
}

static void writes_beside_the_buffer(int fd)
{
	static char bytes[SIZE + 2];

	send_or_copy(fd, bytes + 1, SIZE);
	bytes[0] = bytes[SIZE + 1] = 'X';
	if (!fork()) {
		memset(bytes, 'X', sizeof(bytes));
		_exit(0);
	}
	wait(NULL);
	await_all(fd);
}

static void spins_on_a_duplicate(int fd)
{
	int twin = dup(fd);

	send_or_copy(fd, constant, SIZE);
	while (completed != sent)
		drain(twin);
	close(twin);
}

static void corks(int fd)
{
	sent += send(fd, constant, SIZE, MSG_ZEROCOPY | MSG_MORE) > 0;
	await_all(fd);
}

static void ignores_the_ids(int fd)
{
	if (send_or_copy(fd, constant, SIZE) && await_error(fd, -1))
		completed += !recv(fd, NULL, 0, MSG_ERRQUEUE);
}

static void *send_some(void *)
{
	for (int i = 0; i < 5; i++)
		send_or_copy(shared, constant, SIZE);
	return NULL;
}

static void shares_a_socket(int fd)
{
	pthread_t threads[2];

	shared = fd;
	for (int i = 0; i < 2; i++)
		pthread_create(&threads[i], NULL, send_some, NULL);
	for (int i = 0; i < 2; i++)
		while (pthread_tryjoin_np(threads[i], NULL))
			drain(fd);
	await_all(fd);
}

static void fills_the_buffer_in_a_chain(int fd)
{
	static char buffer[4];
	int ends[2];

	open_ring(0);
	if (pipe(ends))
		err(2, "pipe");
	queue(IORING_OP_READ, ends[0], buffer, 4, 1)->flags = IOSQE_IO_LINK;
	queue(IORING_OP_SEND_ZC, fd, buffer, 4, 2);
	submit();
	if (write(ends[1], "late", 4) != 4)
		err(2, "write");
	for (int last = 0; last < 2;)
		last += !(next_cqe(false).flags & IORING_CQE_F_MORE);
}

static void expects_no_eintr(void)
{
	struct epoll_event event;

	if (!fork()) {
		usleep(10000);
		_exit(0);
	}
	if (epoll_wait(epoll_create1(0), &event, 1, 100))
		err(1, "epoll_wait");
}

static void waits_for_the_peer_to_close(int fd)
{
	shutdown(fd, SHUT_WR);
	if (read(fd, constant, 1))
		errx(1, "the sink has answered");
}

int main(int, char **argv)
{
	int fd = connect_to(argv, SOCK_STREAM);

	unmaps_and_maps_again(fd);
	writes_beside_the_buffer(fd);
	spins_on_a_duplicate(fd);
	corks(fd);
	ignores_the_ids(fd);
	shares_a_socket(fd);
	fills_the_buffer_in_a_chain(fd);
	expects_no_eintr();
	waits_for_the_peer_to_close(fd);
}
