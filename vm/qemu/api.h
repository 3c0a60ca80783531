/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * As much of QEMU's plugin interface as the plugins use. Distributions export
 * the functions, but few ship the header. API_VERSION is that of the QEMU at hand.
 */
#ifndef ZCBED_QEMU_API_H
#define ZCBED_QEMU_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define NO_REGISTERS		0
#define LOADS_AND_STORES	3
#define INSTRUCTION_ROOM	16

struct block;
struct instruction;

/* These callbacks got the plugin's id first, and now get a pointer of the caller's last. */
#if API_VERSION < 7
#define CALLBACK(...)	(uint64_t id __attribute__((unused)) __VA_OPT__(,) __VA_ARGS__)
#else
#define CALLBACK(...)	(__VA_ARGS__ __VA_OPT__(,) void *data __attribute__((unused)))
#endif

/* An older QEMU ignores the last argument. */
void qemu_plugin_reset(uint64_t id, void (*done) CALLBACK(), void *data);
void qemu_plugin_register_vcpu_idle_cb(uint64_t id, void (*idle) CALLBACK(unsigned int cpu),
				       void *data);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id,
					   void (*translated) CALLBACK(struct block *block),
					   void *data);
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *block,
					  void (*before)(unsigned int cpu, void *data),
					  int registers, void *data);
void qemu_plugin_register_vcpu_insn_exec_cb(struct instruction *instruction,
					    void (*before)(unsigned int cpu, void *data),
					    int registers, void *data);
void qemu_plugin_register_vcpu_mem_cb(struct instruction *instruction,
				      void (*after)(unsigned int cpu, uint32_t access,
						    uint64_t address, void *data),
				      int registers, int kinds, void *data);

uint64_t qemu_plugin_tb_vaddr(const struct block *block);
size_t qemu_plugin_tb_n_insns(const struct block *block);
struct instruction *qemu_plugin_tb_get_insn(const struct block *block, size_t index);
uint64_t qemu_plugin_insn_vaddr(const struct instruction *instruction);
void *qemu_plugin_insn_haddr(const struct instruction *instruction);
size_t qemu_plugin_insn_size(const struct instruction *instruction);
unsigned int qemu_plugin_mem_size_shift(uint32_t access);
bool qemu_plugin_mem_is_store(uint32_t access);

#if API_VERSION < 3
const void *qemu_plugin_insn_data(const struct instruction *instruction);
#else
size_t qemu_plugin_insn_data(const struct instruction *instruction, void *to, size_t room);
#endif

static inline size_t read_instruction(const struct instruction *instruction,
				      uint8_t bytes[INSTRUCTION_ROOM])
{
	size_t size = qemu_plugin_insn_size(instruction);

#if API_VERSION < 3
	memcpy(bytes, qemu_plugin_insn_data(instruction), size);
#else
	qemu_plugin_insn_data(instruction, bytes, size);
#endif
	return size;
}

#endif
