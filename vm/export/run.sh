#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-only
#
# Build repro.c, and run it in network namespaces of its own. Run this as root, in a
# virtual machine that you can spare: it provokes a fault of the kernel.
#
#   usage: run.sh{{ " SENDER_NIC PEER_NIC" if nics }}
{% if nics %}
#
# The two must be connected, and unused. The fault was seen with {{ model }} as the sender.
{% endif %}
#
# Exit status: 1 if the fault shows, 0 if it does not, 4 if this cannot run.
# Where there is no compiler, set REPRO to a program that was built elsewhere.

name={{ name | quote }}

report() {
	case $1 in
	0 | 1) [ "$1" = 0 ] || printf 'not '; printf 'ok 1 %s\n' "$name"; exit "$1" ;;
	*) printf 'ok 1 %s # SKIP %s\n' "$name" "$2"; exit 4 ;;
	esac
}

if [ -z "$IN_PRIVATE_MOUNTS" ]; then
	printf 'KTAP version 1\n1..1\n'
{% if nics %}
	[ $# = 2 ] || report 4 'name two connected interfaces'
{% endif %}
	unshare -m true 2>/dev/null || report 4 'this needs root'
	IN_PRIVATE_MOUNTS=1 exec unshare -m /bin/sh "$0" "$@"
fi

# The namespaces last as long as this mount, which nobody else sees.
mkdir -p /run/netns && mount -t tmpfs none /run/netns || report 4 'cannot mount /run/netns'
if [ -z "$REPRO" ]; then
	REPRO=/run/netns/.repro
	TMPDIR=/run/netns ${CC:-cc} -O2 -Wall -Wextra -pthread -o $REPRO "$(dirname "$0")/repro.c" >&2 ||
		report 4 'repro.c does not build'
fi
{% for module, parameter, value in parameters %}

modprobe -q {{ module }} {{ parameter }}={{ value | quote }}
grep -qxF {{ value | quote }} /sys/module/{{ module }}/parameters/{{ parameter }} ||
	report 4 {{ "this needs %s.%s=%s" | format(module, parameter, value) | quote }}
{% endfor %}
{% if modules %}

for module in {{ modules | join(" ") }}; do
	[ -d /sys/module/$module ] || modprobe -q $module
done
{% endif %}

(
	set -e
{% for each in namespaces %}
	ip netns add {{ each | quote }}
{% endfor %}
	ip -n {{ namespace | quote }} link set lo up
{% for nic, end in nics %}
	ip link set dev "{{ nic }}" netns {{ end }} name eth0
{% endfor %}
{% for line in setup %}
	{{ line }}
{% endfor %}
{% for _, end in nics %}
	timeout 20 /bin/sh -c 'until ip -n {{ end }} link show eth0 | grep -q "state UP"; do :; done'
{% endfor %}
) >&2
{# `set -e` has no effect on the left of `||`. #}
if [ $? = 0 ]; then
	trap '' PIPE
	output=$(ip netns exec {{ namespace | quote }} timeout -s KILL "${TIMEOUT:-120}" "$REPRO" 2>&1)
	status=$?
else
	output='the set-up failed' status=4
fi
{% for nic, end in nics %}
ip -n {{ end }} link set dev eth0 down netns $$ name "{{ nic }}"
{% endfor %}
[ -z "$output" ] || printf '%s\n' "$output" | sed 's/^/# /'
report $status "a step before the check went wrong (status $status)"
