// SPDX-License-Identifier: GPL-2.0-only
/* Pair the two ends of each local TCP connection. Attach it to a cgroup, with any loader. */
#include <linux/bpf.h>

#include <asm/socket.h>
#include <bpf/bpf_helpers.h>

/* The series splice-pair-direct calls it bpf_tcp_splice_pair. */
#ifndef KFUNC
#define KFUNC bpf_sock_splice_pair
#endif

struct sock;
extern int KFUNC(struct bpf_sock_ops *ctx, struct sock *peer) __ksym;

/* Sequence numbers are a key that serves both families, across NAT and namespaces. */
struct key {
	__u32 snd_nxt, rcv_nxt;
};

struct {
	__uint(type, BPF_MAP_TYPE_SOCKHASH);
	__uint(max_entries, 256);
	__uint(key_size, sizeof(struct key));
	__uint(value_size, sizeof(__u64));
} sockets SEC(".maps");

/* From a local port to the microseconds for which its reads poll. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 256);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, sizeof(int));
} budgets SEC(".maps");

/* What the kfunc last returned. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, sizeof(int));
} result SEC(".maps");

static __always_inline void insert(struct bpf_sock_ops *ctx)
{
	struct key key = { ctx->snd_nxt, ctx->rcv_nxt };
	__u32 port = ctx->local_port;
	int *budget = bpf_map_lookup_elem(&budgets, &port);

	if (budget)
		bpf_setsockopt(ctx, SOL_SOCKET, SO_BUSY_POLL, budget, sizeof(*budget));
	bpf_sock_hash_update(ctx, &sockets, &key, BPF_ANY);
}

static __always_inline struct key other_end(const struct bpf_sock_ops *ctx)
{
	return (struct key){ ctx->rcv_nxt, ctx->snd_nxt };
}

static __always_inline void pair_with(struct bpf_sock_ops *ctx, struct key key)
{
	struct sock *peer = bpf_map_lookup_elem(&sockets, &key);
	__u32 only = 0;
	int err;

	if (!peer)
		return;
	err = KFUNC(ctx, peer);
	bpf_sk_release(peer);
	bpf_map_update_elem(&result, &only, &err, BPF_ANY);
}

SEC("sockops")
int splice_pair(struct bpf_sock_ops *ctx)
{
	switch (ctx->op) {
	case BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB:
		insert(ctx);
		break;
	case BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB:
		insert(ctx);
		pair_with(ctx, other_end(ctx));
		break;
	}
	return 1;
}

char LICENSE[] SEC("license") = "GPL";
