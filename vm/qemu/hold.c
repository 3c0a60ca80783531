// SPDX-License-Identifier: GPL-2.0-only
/*
 * A QEMU plugin that lets two x86 CPUs take turns, and traces what each touches:
 *
 *   CPU 1 runs the first operation, up to and including the chosen access;
 *   CPU 0 runs the second, until it goes idle or spins;
 *   CPU 1 goes on, until it goes idle or spins; then both are free.
 *
 * A CPU waits by blocking its host thread, which the guest cannot tell from a
 * slow instruction. So every order made here is one that hardware can make.
 */
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "../agent/marks.h"
#include "api.h"

#define HELD_CPU	1
#define OTHER_CPU	0
#define NOBODY		UINT_MAX
#define NOWHERE		INT_MAX

#define TRACE_ROOM	(1 << 18)
#define RANGE_ROOM	4096
#define CALLERS		32
#define CELL_SIZE	8
#define CELL_WRITTEN	1
#define CELL_WOKEN	8
/* Only for a wait that neither halts nor spins, such as QEMU's own for all of its CPUs. */
#define TURN_SECONDS	2

enum instrumentation { OFF, WANTED, ON };
enum phase { FREE, ARMED, ONE_READY, FIRST, SECOND, FIRST_AGAIN };

enum kind {
	PLAIN,
	OPAQUE,	/* counts as one step that touches nothing, with all that it calls */
	FOCUS,	/* flagged in the trace, with all that it calls */
	SWITCH,	/* returns in another thread */
	SOFTIRQ, /* is traced even if it has interrupted something opaque */
	WAKE,	/* is opaque, but ends with a store to CELL_WOKEN */
};

/* Mirrored by zcbed/machine/hold_plugin.py. */
static struct shared {
	uint64_t instrumentation, phase;
	uint64_t target, visits_left;
	uint64_t held_after;	/* so many accesses, or 0 if the target was not reached */
	uint64_t timed_out, range_count, lengths[2];
	uint64_t callers[CALLERS];
	struct range { uint64_t start, end, kind; } ranges[RANGE_ROOM];
	struct trace {
		uint64_t instructions[TRACE_ROOM], cells[TRACE_ROOM];
		uint8_t focused[TRACE_ROOM];
	} traces[2];
} *shared;

static struct stack {
	int depth, opaque_from, focus_from;
	int softirq_from, opaque_below_softirq;
	uint64_t callers[CALLERS];
} stacks[2];

static const struct stack empty_stack = {
	.opaque_from = NOWHERE, .focus_from = NOWHERE, .softirq_from = NOWHERE,
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static _Atomic unsigned int traced = NOBODY;
static uint64_t plugin_id;

int qemu_plugin_version = API_VERSION;

static void enter_locked(enum phase phase)
{
	shared->phase = phase;
	traced = phase == SECOND ? OTHER_CPU : phase >= FIRST ? HELD_CPU : NOBODY;
	pthread_cond_broadcast(&changed);
}

static void await_turn_locked(unsigned int cpu)
{
	struct timespec deadline;

	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec += TURN_SECONDS;
	while (shared->phase != FREE && traced != cpu) {
		if (pthread_cond_timedwait(&changed, &lock, &deadline)) {
			shared->timed_out = true;
			enter_locked(FREE);
		}
	}
}

static void hold(void)
{
	const struct stack *stack = &stacks[HELD_CPU];

	pthread_mutex_lock(&lock);
	if (shared->phase == FIRST) {
		shared->held_after = shared->lengths[HELD_CPU];
		for (unsigned int i = 0; i < CALLERS; i++)
			shared->callers[i] = stack->callers[(stack->depth - 1 - i) % CALLERS];
		enter_locked(SECOND);
		await_turn_locked(HELD_CPU);
	}
	pthread_mutex_unlock(&lock);
}

/* HLT or PAUSE: this CPU has nothing more to do, or needs something of the other. */
static void on_wait(unsigned int cpu, void *unused)
{
	(void)unused;
	if (cpu != traced)
		return;
	pthread_mutex_lock(&lock);
	if (shared->phase == FIRST) {
		enter_locked(SECOND);
	} else if (shared->phase == SECOND && shared->held_after) {
		enter_locked(FIRST_AGAIN);
		await_turn_locked(cpu);
	} else {
		enter_locked(FREE);
	}
	pthread_mutex_unlock(&lock);
}

static void on_mark(unsigned int cpu, void *data)
{
	enum mark mark = (uintptr_t)data;

	if (cpu > HELD_CPU)
		return;
	pthread_mutex_lock(&lock);
	if (mark == MARK_END) {
		enter_locked(FREE);
	} else if (mark == MARK_DONE) {
		stacks[cpu].opaque_from = INT_MIN;
	} else if (shared->phase == ARMED || shared->phase == ONE_READY) {
		stacks[cpu] = empty_stack;
		enter_locked(shared->phase + 1);
		await_turn_locked(cpu);
	}
	pthread_mutex_unlock(&lock);
}

static enum kind kind_of(uint64_t instruction)
{
	size_t low = 0, high = shared->range_count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (instruction < shared->ranges[middle].start)
			high = middle;
		else if (instruction >= shared->ranges[middle].end)
			low = middle + 1;
		else
			return shared->ranges[middle].kind;
	}
	return PLAIN;
}

static void append(unsigned int cpu, uint64_t instruction, uint64_t cell)
{
	struct trace *trace = &shared->traces[cpu];
	uint64_t index = shared->lengths[cpu];

	if (index == TRACE_ROOM)
		return;
	trace->instructions[index] = instruction;
	trace->cells[index] = cell;
	trace->focused[index] = stacks[cpu].focus_from != NOWHERE;
	shared->lengths[cpu]++;
	if (cpu == HELD_CPU && instruction == shared->target && !--shared->visits_left)
		hold();
}

static enum kind record(unsigned int cpu, uint64_t instruction, uint64_t cell)
{
	struct stack *stack = &stacks[cpu];
	enum kind kind = kind_of(instruction);

	if (kind == SWITCH) {
		*stack = empty_stack;
		stack->opaque_from = 0;
	} else if (kind == SOFTIRQ && stack->softirq_from == NOWHERE) {
		stack->softirq_from = stack->depth;
		stack->opaque_below_softirq = stack->opaque_from;
		stack->opaque_from = NOWHERE;
	} else if ((kind == OPAQUE || kind == WAKE) && stack->depth < stack->opaque_from) {
		stack->opaque_from = stack->depth;
	} else if (kind == FOCUS && stack->depth < stack->focus_from) {
		stack->focus_from = stack->depth;
	}
	if (stack->opaque_from == NOWHERE)
		append(cpu, instruction, cell);
	return kind;
}

/* Also between the load and the store of one instruction, unless that is atomic. */
static void on_access(unsigned int cpu, uint32_t access, uint64_t address, void *instruction)
{
	uint64_t end;

	if (cpu != traced || stacks[cpu].opaque_from != NOWHERE)
		return;
	end = address + (1 << qemu_plugin_mem_size_shift(access));
	for (uint64_t cell = address & -CELL_SIZE; cell < end; cell += CELL_SIZE)
		record(cpu, (uintptr_t)instruction,
		       cell | (qemu_plugin_mem_is_store(access) ? CELL_WRITTEN : 0));
}

static void on_call(unsigned int cpu, void *instruction)
{
	if (cpu != traced)
		return;
	record(cpu, (uintptr_t)instruction, 0);
	stacks[cpu].callers[(unsigned int)stacks[cpu].depth++ % CALLERS] = (uintptr_t)instruction;
}

static void on_return(unsigned int cpu, void *instruction)
{
	struct stack *stack;

	if (cpu != traced)
		return;
	stack = &stacks[cpu];
	if (record(cpu, (uintptr_t)instruction, 0) == WAKE && stack->opaque_from == stack->depth)
		append(cpu, (uintptr_t)instruction, CELL_WOKEN | CELL_WRITTEN);
	stack->callers[(unsigned int)--stack->depth % CALLERS] = 0;
	if (stack->depth < stack->opaque_from)
		stack->opaque_from = NOWHERE;
	if (stack->depth < stack->focus_from)
		stack->focus_from = NOWHERE;
	if (stack->softirq_from != NOWHERE && stack->depth < stack->softirq_from) {
		stack->softirq_from = NOWHERE;
		stack->opaque_from = stack->opaque_below_softirq;
	}
}

static void instrument(struct instruction *instruction)
{
	void *data = (void *)qemu_plugin_insn_vaddr(instruction);
	void (*before)(unsigned int, void *) = NULL;
	uint8_t bytes[INSTRUCTION_ROOM] = {}, *opcode = bytes;
	uint32_t displacement;

	read_instruction(instruction, bytes);
	memcpy(&displacement, bytes + 3, sizeof(displacement));
	/* REX, and the prefixes with which the kernel pads the calls that it patches. */
	while ((*opcode & 0xf0) == 0x40 || *opcode == 0x2e || *opcode == 0x3e)
		opcode++;

	if ((*opcode & 0xf0) == 0x50) {
		return;	/* push and pop */
	} else if (*opcode == 0xe8 || (*opcode == 0xff && (opcode[1] & 0x38) == 0x10)) {
		before = on_call;
	} else if (*opcode == 0xc3 || !memcmp(bytes, "\xf3\xc3", 2)) {
		before = on_return;
	} else if (*opcode == 0xf4 || !memcmp(bytes, "\xf3\x90", 2)) {
		before = on_wait;
	} else if (!memcmp(bytes, "\x0f\x1f\x80", 3) && displacement - MARK_BASE <= MARK_END) {
		before = on_mark;
		data = (void *)(uintptr_t)(displacement - MARK_BASE);
	}
	if (before)
		qemu_plugin_register_vcpu_insn_exec_cb(instruction, before, NO_REGISTERS, data);
	else if (kind_of((uintptr_t)data) != OPAQUE)
		qemu_plugin_register_vcpu_mem_cb(instruction, on_access, NO_REGISTERS,
						 LOADS_AND_STORES, data);
}

static void on_translation CALLBACK(struct block *block)
{
	for (size_t i = 0; i < qemu_plugin_tb_n_insns(block); i++)
		instrument(qemu_plugin_tb_get_insn(block, i));
}

static void on_reset CALLBACK()
{
	qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, on_translation, NULL);
	shared->instrumentation = ON;
}

/* The boot runs at full speed. A reset, which only a CPU's thread may ask for, retranslates. */
static void on_idle CALLBACK(unsigned int cpu)
{
	if (cpu == OTHER_CPU && shared->instrumentation == WANTED)
		qemu_plugin_reset(plugin_id, on_reset, NULL);
}

int qemu_plugin_install(uint64_t id, const void *information, int argc, char **argv)
{
	int fd;

	(void)information;
	if (argc != 1 || sscanf(argv[0], "fd=%d", &fd) != 1)
		return -1;
	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (shared == MAP_FAILED)
		return -1;
	plugin_id = id;
	qemu_plugin_register_vcpu_idle_cb(id, on_idle, NULL);
	return 0;
}
