import pytest

from zcbed.kernel.touched import functions_at

SOURCE = """\
#include <linux/skbuff.h>

struct counter {
	int value;
};

/* A comment with call(parentheses);
{
 */
static inline int helper(struct counter *counter)
{
	return counter->value++;
}

static void
middle(struct counter *counter,
       int unused)
	__must_hold(&lock)
{
	if (helper(counter)) {
		return;
	}
}

int entry(struct counter *counter)
{
	middle(counter, 0);
}
EXPORT_SYMBOL(entry);

void outer(void)
{
	entry(NULL);
}

SYSCALL_DEFINE0(nothing)
{
	return 0;
}
"""


def line_of(text):
    return SOURCE[: SOURCE.index(text)].count("\n") + 1


@pytest.mark.parametrize(
    ("changed", "functions"),
    [
        ("value++", {"helper", "middle", "entry"}),
        ("int unused", {"middle", "entry"}),
        ("middle(counter, 0)", {"entry", "outer"}),
        ("entry(NULL)", {"outer"}),
        ("#include", set()),
        ("A comment", set()),
        ("EXPORT_SYMBOL", set()),
        ("int value", None),
        ("return 0", None),
    ],
)
def test_a_change_names_its_function_and_those_it_may_be_inlined_into(changed, functions):
    assert functions_at(SOURCE, [line_of(changed)]) == functions
