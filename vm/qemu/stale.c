// SPDX-License-Identifier: GPL-2.0-only
/*
 * A QEMU plugin that keeps an x86 CPU from running an int3 that is gone.
 *
 * The kernel patches live code, as for a static key, by way of an int3. QEMU
 * drops its translations of a byte before the byte is stored, so one that
 * another CPU is making just then keeps the int3 for ever, and the kernel dies
 * of a breakpoint that it no longer knows.
 *
 * Before it forgets a breakpoint, the kernel has every CPU execute IRET. That
 * is where all translations are dropped if one of them may be stale.
 */
#include <pthread.h>
#include <string.h>

#include "api.h"

#define INT3		0xcc
#define IRETQ		"\x48\xcf"
#define DOUBT_ROOM	256

/* From 9.1 QEMU reads the byte anew, and may find the start of a NOP, call or jump by then. */
#if API_VERSION < 3
static const char once_int3[] = "\xcc";
#else
static const char once_int3[] = "\xcc\x0f\x2e\x66\xe8\xe9\xeb";
#endif

/*
 * QEMU is sure to drop a translated int3 in time once its translator has
 * finished, and after that no CPU was in the middle of a store.
 */
static struct doubt {
	const volatile uint8_t *byte;
	pthread_t translator;
	bool finished;
	uint64_t cpus_since;
} doubts[DOUBT_ROOM];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t doubt_count;
static uint64_t plugin_id, running_cpus;

int qemu_plugin_version = API_VERSION;

static void start CALLBACK();

static void retranslate(void)
{
	qemu_plugin_reset(plugin_id, start, NULL);
}

static void on_iret(unsigned int cpu, void *unused)
{
	bool stale = false;

	(void)unused;
	pthread_mutex_lock(&lock);
	running_cpus |= 1ull << cpu;
	for (size_t i = doubt_count; i--;) {
		struct doubt *doubt = &doubts[i];

		doubt->finished |= pthread_equal(doubt->translator, pthread_self());
		if (doubt->finished)
			doubt->cpus_since |= 1ull << cpu;
		if (*doubt->byte != INT3)
			stale = true;
		else if (doubt->cpus_since == running_cpus)
			*doubt = doubts[--doubt_count];
	}
	pthread_mutex_unlock(&lock);
	if (stale)
		retranslate();
}

static void on_int3_translated(const uint8_t *byte)
{
	bool full;

	pthread_mutex_lock(&lock);
	full = doubt_count == DOUBT_ROOM;
	if (!full)
		doubts[doubt_count++] = (struct doubt){ .byte = byte, .translator = pthread_self() };
	pthread_mutex_unlock(&lock);
	if (full)
		retranslate();
}

/* Either instruction ends a block. */
static void on_translation CALLBACK(struct block *block)
{
	struct instruction *last = qemu_plugin_tb_get_insn(block, qemu_plugin_tb_n_insns(block) - 1);
	uint8_t bytes[INSTRUCTION_ROOM] = {};
	size_t size;

	if (!last || (int64_t)qemu_plugin_insn_vaddr(last) >= 0)
		return;	/* not the kernel's */
	size = read_instruction(last, bytes);
	if (size == 2 && !memcmp(bytes, IRETQ, size))
		qemu_plugin_register_vcpu_insn_exec_cb(last, on_iret, NO_REGISTERS, NULL);
	else if (size == 1 && memchr(once_int3, *bytes, strlen(once_int3)) &&
		 qemu_plugin_insn_haddr(last))
		on_int3_translated(qemu_plugin_insn_haddr(last));
}

/* No CPU runs, and nothing is translated. */
static void start CALLBACK()
{
	doubt_count = 0;
	qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, on_translation, NULL);
}

int qemu_plugin_install(uint64_t id, const void *information, int argc, char **argv)
{
	(void)information;
	(void)argc;
	(void)argv;
	plugin_id = id;
	qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation, NULL);
	return 0;
}
