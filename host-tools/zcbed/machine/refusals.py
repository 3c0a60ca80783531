"""Why a host gives no taps. The kernel answers most of the causes with the same EPERM."""

import contextlib
import os
from pathlib import Path

_LIMIT = "63000"
_SWITCHES = (
    # The sysctl, the value that refuses, one that allows, and whether it binds root too.
    ("user.max_net_namespaces", "0", _LIMIT, True, "network namespaces are turned off"),
    ("user.max_user_namespaces", "0", _LIMIT, False, "user namespaces are turned off"),
    ("kernel.unprivileged_userns_clone", "0", "1", False, "only root may make user namespaces"),
    (
        "kernel.apparmor_restrict_unprivileged_userns",
        *("1", "0", False, "AppArmor denies capabilities in an ordinary user's namespaces"),
    ),
)


def tap_remedy(complaint: str, root: Path = Path("/")) -> str:
    """The cause and its cure, given what the failed attempt printed."""

    def read(name: str) -> str:
        with contextlib.suppress(OSError):
            return (root / name).read_text().strip()
        return ""

    tun, privileged = root / "dev/net/tun", os.geteuid() == 0
    if os.path.exists(tun.parent) and not os.access(tun.parent, os.X_OK):
        return "you may not enter /dev/net: sudo chmod 755 /dev/net"
    if not os.path.exists(tun):
        return "there is no /dev/net/tun: modprobe tun, or give a container --device /dev/net/tun"
    if not os.access(tun, os.R_OK | os.W_OK):
        return "you may not open /dev/net/tun: sudo chmod 666 /dev/net/tun"
    for name, refusing, allowing, binds_root, cause in _SWITCHES:
        if read(f"proc/sys/{name.replace('.', '/')}") == refusing and privileged <= binds_root:
            return f"{cause}: sudo sysctl {name}={allowing}"
    for words, module in (("device type", "bridge"), ("qdisc", "sch_tbf"), ("such device", "tun")):
        if words in complaint:
            return f"the host's kernel has not loaded {module}: sudo modprobe {module}"
    if privileged or "Seccomp:\t2" in read("proc/self/status"):
        return "a sandbox refuses them: give a container --cap-add SYS_ADMIN --cap-add NET_ADMIN"
    return "a security policy or a chroot refuses user namespaces: run as root"
