// SPDX-License-Identifier: GPL-2.0-only
/* The sockets that the program sends on. */
#include "watcher.h"

#include <glob.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <linux/sockios.h>
#include <linux/tcp.h>

struct channels channels;

int socket_option(int fd, int level, int name)
{
	socklen_t size = sizeof(int);
	int value = 0;

	getsockopt(fd, level, name, &value, &size);
	return value;
}

int queued(const struct channel *channel, int request)
{
	int bytes = 0;

	if (channel->fd >= 0)
		ioctl(channel->fd, request, &bytes);
	return bytes;
}

struct channel *find_channel(ino_t inode)
{
	struct channel *channel;

	LIST_FOREACH(channel, &channels, link)
		if (channel->inode == inode)
			break;
	return channel;
}

bool sends_zerocopy(ino_t inode)
{
	const struct channel *channel = find_channel(inode);

	return channel && (channel->next_id || channel->pending || channel->flag_ignored);
}

struct channel *get_channel(const struct thread *thread, int theirs)
{
	int fd = take_descriptor(thread->pidfd, theirs);
	struct channel *channel = NULL;
	struct stat status;

	if (fd < 0 && inode_of(thread, theirs))
		cannot_follow("a thread that outlives the main one, before Linux 6.9");
	if (!fstat(fd, &status) && S_ISSOCK(status.st_mode)) {
		if (!(channel = find_channel(status.st_ino))) {
			channel = allocate(sizeof(*channel));
			channel->inode = status.st_ino;
			channel->family = socket_option(fd, SOL_SOCKET, SO_DOMAIN);
			channel->protocol = socket_option(fd, SOL_SOCKET, SO_PROTOCOL);
			channel->fd = -1;
			LIST_INSERT_HEAD(&channels, channel, link);
		}
		channel->users++;
		if (channel->fd < 0) {
			channel->fd = fd;
			return channel;
		}
	}
	close(fd);
	return channel;
}

/* Our descriptor would keep the program's close() from ending the connection. */
void put_channel(struct channel *channel)
{
	if (channel && !--channel->users && channel->fd >= 0) {
		close(channel->fd);
		channel->fd = -1;
	}
}

/* The bytes that TCP has, on sockets with pending sends. */
long unacknowledged(void)
{
	struct channel *channel;
	long bytes = 0;

	LIST_FOREACH(channel, &channels, link)
		if (channel->protocol == IPPROTO_TCP)
			bytes += queued(channel, SIOCOUTQ);
	return bytes;
}

static void mark_open_channels(const struct thread *thread)
{
	struct channel *channel;
	struct stat status;
	char pattern[64];
	glob_t files;

	snprintf(pattern, sizeof(pattern), "/proc/%d/fd/*", thread->tid);
	if (glob(pattern, GLOB_NOSORT, NULL, &files))
		return;
	for (size_t i = 0; i < files.gl_pathc; i++)
		if (!stat(files.gl_pathv[i], &status) && (channel = find_channel(status.st_ino)))
			channel->open = true;
	globfree(&files);
}

/* For a program that has gone quiet, make up for the ways in which being watched differs. */
void tend_channels(void)
{
	struct channel *channel;
	struct thread *thread;

	LIST_FOREACH(thread, &threads, link)
		mark_open_channels(thread);
	LIST_FOREACH(channel, &channels, link) {
		/* Push corked data, as the probe timer would if a path's were not set to 100 s. */
		if (channel->protocol == IPPROTO_TCP && queued(channel, SIOCOUTQNSD)) {
			int before = socket_option(channel->fd, IPPROTO_TCP, TCP_NODELAY), on = 1;

			setsockopt(channel->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
			setsockopt(channel->fd, IPPROTO_TCP, TCP_NODELAY, &before, sizeof(before));
		}
		if (!channel->open && channel->fd >= 0) {
			close(channel->fd);
			channel->fd = -1;
		}
		channel->open = false;
	}
}
