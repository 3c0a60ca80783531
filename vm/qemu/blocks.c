// SPDX-License-Identifier: GPL-2.0-only
/*
 * A QEMU plugin that marks where each block of the kernel's code starts when it
 * is run. The host reads and clears the marks between tests.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "api.h"

/* So many bytes of code share a mark. Mirrored by zcbed/machine/block_plugin.py. */
#define GRANULE	8

static uint8_t *marks;
static uint64_t text_start, mark_count;

int qemu_plugin_version = API_VERSION;

static void on_block(unsigned int cpu, void *mark)
{
	(void)cpu;
	*(uint8_t *)mark = 1;
}

static void on_translation CALLBACK(struct block *block)
{
	uint64_t index = (qemu_plugin_tb_vaddr(block) - text_start) / GRANULE;

	if (index < mark_count)
		qemu_plugin_register_vcpu_tb_exec_cb(block, on_block, NO_REGISTERS, &marks[index]);
}

int qemu_plugin_install(uint64_t id, const void *information, int argc, char **argv)
{
	char path[64];
	int fd;

	(void)information;
	if (argc != 3 || sscanf(argv[0], "marks=%63s", path) != 1 ||
	    sscanf(argv[1], "start=%" SCNu64, &text_start) != 1 ||
	    sscanf(argv[2], "count=%" SCNu64, &mark_count) != 1)
		return -1;
	fd = open(path, O_RDWR);
	marks = mmap(NULL, mark_count, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	if (marks == MAP_FAILED)
		return -1;
	qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation, NULL);
	return 0;
}
