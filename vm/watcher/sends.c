// SPDX-License-Identifier: GPL-2.0-only
/* Sends on a socket. Ids are counted as the contract says, whatever the kernel does. */
#include "watcher.h"

#include <netinet/in.h>

#include <linux/tcp.h>

struct sends pending = TAILQ_HEAD_INITIALIZER(pending);

static bool is_inet(const struct channel *channel)
{
	return channel->family == AF_INET || channel->family == AF_INET6;
}

struct send *new_send(const struct thread *thread, struct channel *channel, const char *call,
		      size_t size)
{
	static const struct channel unknown;
	static long sends;
	const struct channel *socket = channel ?: &unknown;
	struct send *send = allocate(sizeof(*send));

	send->number = ++sends;
	send->process = thread->process;
	if ((send->channel = channel)) {
		channel->users++;
		channel->pending++;
	}
	TAILQ_INSERT_TAIL(&pending, send, link);
	event("send", "'number':%ld,'call':'%s','site':%d,'socket':%lu,'family':%d,'protocol':%d,"
	      "'size':%zu,'trace':%d,'batch':%ld", send->number, call, thread->site, socket->inode,
	      socket->family, socket->protocol, size, trace_of(thread->site, size), thread->batch);
	return send;
}

/* With the place of a TCP send's end in its stream, or else -1. */
void log_result(const struct send *send, long result, long long stream_end)
{
	struct sockaddr_in6 own = { 0 };
	socklen_t size = sizeof(own);

	if (send->channel)
		getsockname(send->channel->fd, (void *)&own, &size);
	event("result", "'send':%ld,'result':%ld,'port':%d,'stream_end':%lld", send->number, result,
	      ntohs(own.sin6_port), stream_end);
	if (result > 0)
		made_progress();
}

void end_send(struct send *send)
{
	unwatch_buffers(send);
	TAILQ_REMOVE(&pending, send, link);
	if (send->channel)
		send->channel->pending--;
	put_channel(send->channel);
	free(send->pieces);
	free(send);
}

static int parts_of(const struct thread *thread, int index, struct iovec *parts)
{
	if (thread->nr != SYS_sendto)
		return read_message(thread->process,
				    thread->args[1] + index * sizeof(struct mmsghdr), parts);
	parts[0] = (struct iovec){ (void *)thread->args[1], thread->args[2] };
	return 1;
}

static bool is_flagged(const struct thread *thread)
{
	return thread->args[thread->nr == SYS_sendmsg ? 2 : 3] & MSG_ZEROCOPY;
}

enum next enter_send(struct thread *thread)
{
	struct channel *channel = get_channel(thread, thread->args[0]);
	struct iovec parts[MAX_PARTS];

	if (!channel)
		return RESUME;
	thread->zerocopy = is_flagged(thread) &&
			   socket_option(channel->fd, SOL_SOCKET, SO_ZEROCOPY);
	if (thread->zerocopy && !is_inet(channel)) {
		cannot_follow("MSG_ZEROCOPY on a socket that is neither TCP nor UDP");
		put_channel(channel);
		return RESUME;
	}
	/* Of two calls at once, we could not tell which got which id. */
	if (thread->zerocopy && channel->sender) {
		put_channel(channel);
		return PARK;
	}
	thread->channel = channel;
	if (is_flagged(thread))
		thread->site = call_site(thread);
	if (thread->zerocopy) {
		channel->sender = thread;
		before_send(thread, total_size(parts, parts_of(thread, 0, parts)),
			    thread->nr == SYS_sendmmsg ? thread->args[2] : 1);
	}
	return SEE_EXIT;
}

static long long stream_end(const struct channel *channel)
{
	struct tcp_info info = { 0 };
	socklen_t size = sizeof(info);

	if (channel->protocol != IPPROTO_TCP ||
	    getsockopt(channel->fd, IPPROTO_TCP, TCP_INFO, &info, &size))
		return -1;
	return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes;
}

static void enter_message(struct thread *thread, int index, long result, long long end)
{
	const char *call = thread->nr == SYS_sendto ? "send" :
			   thread->nr == SYS_sendmsg ? "sendmsg" : "sendmmsg";
	struct channel *channel = thread->channel;
	struct iovec parts[MAX_PARTS];
	struct send *send;
	int count;

	if (!thread->zerocopy) {
		if (result > 0 && (is_flagged(thread) || is_inet(channel)))
			event("copy", "'call':'%s','site':%d,'socket':%lu,'size':%ld,'flagged':%d",
			      call, thread->site, channel->inode, result, is_flagged(thread));
		channel->flag_ignored |= is_flagged(thread);
		return;
	}
	count = parts_of(thread, index, parts);
	send = new_send(thread, channel, call, total_size(parts, count));
	log_result(send, result, end);
	if (result <= 0)
		return end_send(send);
	send->id = channel->next_id++;
	describe_buffers(send, parts, count);
	limit_buffers(send, result);
	watch_buffers(send);
	log_known_changes();
}

enum next leave_send(struct thread *thread, long result)
{
	struct channel *channel = thread->channel;
	long long end = thread->zerocopy ? stream_end(channel) : -1;

	if (thread->nr == SYS_sendmmsg && result > 0) {
		static struct mmsghdr messages[MAX_PARTS];

		peek(thread->process, thread->args[1], messages, result * sizeof(*messages));
		for (int i = 0; i < result && end >= 0; i++)
			end -= messages[i].msg_len;
		for (int i = 0; i < result; i++)
			enter_message(thread, i, messages[i].msg_len,
				      end < 0 ? end : (end += messages[i].msg_len));
	} else {
		enter_message(thread, 0, result, end);
	}
	if (thread->zerocopy) {
		channel->sender = NULL;
		after_send(thread);
	}
	thread->channel = NULL;
	put_channel(channel);
	if (result == -EAGAIN || result == -ENOBUFS)
		looked(thread, false);
	return RESUME;
}
