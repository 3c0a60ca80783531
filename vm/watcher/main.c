// SPDX-License-Identifier: GPL-2.0-only
/* watcher sink|run|watch NAME=VALUE... [-- PROGRAM ARG...] */
#include "watcher.h"

#include <stdarg.h>
#include <time.h>

static char **options;

const char *option(const char *name)
{
	size_t length = strlen(name);

	for (char **word = options; *word && strcmp(*word, "--"); word++)
		if (!strncmp(*word, name, length) && (*word)[length] == '=')
			return *word + length + 1;
	errx(1, "no option %s", name);
}

long number_option(const char *name)
{
	return atol(option(name));
}

void *allocate(size_t size)
{
	void *memory = calloc(1, size + 1);

	if (!memory)
		err(1, "calloc");
	return memory;
}

long now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* In `format`, ' stands for JSON's quotation mark. */
void event(const char *name, const char *format, ...)
{
	char quoted[256];
	va_list values;
	size_t i = 0;

	do
		quoted[i] = format[i] == '\'' ? '"' : format[i];
	while (format[i++]);
	printf("{\"event\":\"%s\",", name);
	va_start(values, format);
	vprintf(quoted, values);
	va_end(values);
	puts("}");
}

/* The last two results stay valid. */
const char *hex(const void *data, size_t size)
{
	static char *texts[2];
	static int turn;
	const unsigned char *bytes = data;

	turn = !turn;
	free(texts[turn]);
	texts[turn] = allocate(2 * size);
	for (size_t i = 0; i < 2 * size; i++)
		texts[turn][i] = "0123456789abcdef"[i % 2 ? bytes[i / 2] & 15 : bytes[i / 2] >> 4];
	return texts[turn];
}

void cannot_follow(const char *what)
{
	static const char *last;

	if (what != last)
		event("blind", "'what':'%s'", last = what);
}

void become(char **argv)
{
	if (chroot(option("root")) || chdir(option("directory")))
		err(127, "cannot enter %s", option("directory"));
	execvp(argv[0], argv);
	err(errno == ENOENT ? 127 : 126, "cannot run %s", argv[0]);
}

int main(int argc, char **argv)
{
	char **program = argv;

	if (argc < 2)
		errx(1, "no mode");
	options = argv + 2;
	if (!strcmp(argv[1], "sink"))
		return sink();
	while (*program && strcmp(*program++, "--"))
		;
	if (!*program)
		errx(1, "no program");
	if (!strcmp(argv[1], "run"))
		become(program);
	return watch(program);
}
