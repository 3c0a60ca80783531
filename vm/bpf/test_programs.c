// SPDX-License-Identifier: GPL-2.0-only
/* The SOCKMAP program, and on its maps the programs whose wishes a kernel has to refuse. */
#include "splice_pair.c"

/* Where a test puts a socket of its choice. */
#define STRANGER ((struct key){ 0, 0 })

/* For the programs that a map of paired sockets cannot have. */
struct {
	__uint(type, BPF_MAP_TYPE_SOCKHASH);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(struct key));
	__uint(value_size, sizeof(__u64));
} inspected SEC(".maps");

SEC("sockops")
int pair_with_stranger(struct bpf_sock_ops *ctx)
{
	if (ctx->op == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB) {
		insert(ctx);
		pair_with(ctx, STRANGER);
	}
	return 1;
}

SEC("sockops")
int pair_outside_the_map(struct bpf_sock_ops *ctx)
{
	if (ctx->op == BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB)
		insert(ctx);
	else if (ctx->op == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB)
		pair_with(ctx, other_end(ctx));
	return 1;
}

SEC("sockops")
int pair_before_the_handshake(struct bpf_sock_ops *ctx)
{
	if (ctx->op == BPF_SOCK_OPS_TCP_CONNECT_CB)
		pair_with(ctx, STRANGER);
	return 1;
}

/* Both ends of a connection that TCP_REPAIR restores are active ones. */
SEC("sockops")
int pair_active_ends(struct bpf_sock_ops *ctx)
{
	if (ctx->op == BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB) {
		insert(ctx);
		pair_with(ctx, other_end(ctx));
	}
	return 1;
}

SEC("sockops")
int pair_twice(struct bpf_sock_ops *ctx)
{
	if (ctx->op == BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB) {
		insert(ctx);
	} else if (ctx->op == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB) {
		insert(ctx);
		pair_with(ctx, other_end(ctx));
		pair_with(ctx, other_end(ctx));
	}
	return 1;
}

SEC("cgroup_skb/egress")
int pair_from_another_type(void *ctx)
{
	KFUNC(ctx, ctx);
	return 1;
}

SEC("sk_skb/verdict")
int pass_everything(void)
{
	return SK_PASS;
}

SEC("sk_msg")
int redirect_to_stranger(struct sk_msg_md *msg)
{
	return bpf_msg_redirect_hash(msg, &sockets, &STRANGER, BPF_F_INGRESS);
}
